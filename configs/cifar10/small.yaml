# Federated SimCLR for one CPU core. The server needs only sums, so --secure_aggregation true works.
# docs/results.md has its figures, and small_local.yaml is its baseline.
config: quick.yaml
encoder: medium_cnn
rounds: 700
eval_every: 175
clients_per_round: 10
local_steps: 1
batch_size: 48
one_batch: true
method:
  user_verification: 3
  user_vectors: moments
  hidden_dim: 64
views:
  first_scale: 0.5
  growth: 0.4
  crop_min: 0.6
  jitter: 0.3
  grey: 0.05
server:
  class_path: FedMuon
  lr: 0.02
  beta1: 0.8
  weight_decay: 0.3
  warmup: 10
  hold: 0.1
  schedule: linear
probe:
  labels: null
