# The setting of the FedEMA paper (arXiv 2204.04385), from the authors' EasyFL.
config: fedavg.yaml
encoder: resnet18
norm: batch
rounds: 100
eval_every: 20
clients_per_round: 5
local_epochs: 5
batch_size: 128
lr: 0.032
momentum: 0.9
weight_decay: 0.0005
schedule: cosine
data:
  val_fraction: 0.0
method:
  hidden_dim: 4096
  projection_dim: 2048
  head_norm: batch
views:
  crop_min: 0.08
  brightness: 0.8
  contrast: 0.8
  saturation: 0.8
  hue: 0.2
