# A small model that learns from a run's: see docs/guides/adapt.md. `fedssl distil` starts from this file.
# In a deployment, give the run as --encoder.
method: Distillation
partition: Natural
rounds: 600
eval_every: 100000
# The sites send one gradient a round, and the server's optimiser does the rest.
local_steps: 1
batch_size: 32
optimizer: sgd
lr: 0.1
server:
  class_path: FedMuon
  lr: 0.012
  beta1: 0.8
  weight_decay: 0.1
  warmup: 20
  schedule: linear
data:
  val_fraction: 0
classifier:
  spectral: true
  self_training: 20
rank:
  images: 1000
# The teacher has seen the whole image in its own colours, so the views stay near that.
views:
  first_scale: 0.5
  growth: null
  crop_min: 0.6
  flip: 0.0
  jitter: 0.0
  grey: 0.0
