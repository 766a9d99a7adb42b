# Federated SimCLR that verifies against the cohort, for one CPU core. docs/results.md has its figures.
# small_local.yaml is its baseline. Add --precision bf16 if the processor has it.
config: quick.yaml
encoder: medium_cnn
rounds: 1000
eval_every: 250
clients_per_round: 10
local_steps: 1
batch_size: 48
method:
  user_verification: 2
  user_vectors: cohort
  user_temperature: 0.2
views:
  crop_min: 0.5
  jitter: 0.3
  grey: 0.05
server:
  class_path: FedMuon
  lr: 0.025
  warmup: 10
  schedule: linear
probe:
  labels: null
