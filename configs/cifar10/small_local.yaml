# Local SimCLR with its own best settings, and as many rounds as fit in the time of small.yaml.
config: small.yaml
rounds: 760
eval_every: 190
method:
  user_verification: 0
  temperature: 0.1
  hidden_dim: 128
views:
  crop_min: 0.3
  jitter: 0.8
  grey: 0.2
