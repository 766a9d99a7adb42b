# Learns at epsilon 8, from random weights. That takes many clients and few weights: see docs/guides/privacy.md.
config: quick.yaml
encoder: tiny_cnn
rounds: 50
clients_per_round: 100
local_steps: 1
partition:
  clients: 2000
method:
  user_verification: 0
  hidden_dim: 64
  projection_dim: 32
views:
  crop_min: 0.5
  jitter: 0.3
  grey: 0.05
server:
  lr: 0.005
privacy:
  epsilon: 8
  clip: 0.1
