# Federated SimCLR that verifies against the cohort, for one CPU core. docs/results.md has its figures.
# For Local SimCLR, add --method.user_verification 0.
config: quick.yaml
encoder: medium_cnn
rounds: 600
eval_every: 600
clients_per_round: 10
local_steps: 1
batch_size: 48
method:
  user_verification: 2
  user_vectors: cohort
  user_temperature: 0.2
server:
  class_path: FedMuon
  lr: 0.01
  warmup: 10
  schedule: linear
probe:
  labels: null
