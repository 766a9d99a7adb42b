# A candidate for the paper's accuracy in a fifth of its rounds: small.yaml's method and server, with
# the paper's encoder. It has not been run at this size.
config: label_skew.yaml
rounds: 2000
eval_every: 100
local_steps: 1
data:
  val_fraction: 0.1
method:
  temperature: 0.2
  user_verification: 3
  user_vectors: moments
server:
  class_path: FedMuon
  lr: 0.01
  beta1: 0.8
  weight_decay: 0.1
  warmup: 50
  hold: 0.1
  schedule: linear
