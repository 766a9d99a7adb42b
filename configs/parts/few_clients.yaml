# What most baselines were designed for, at a size for a CPU: five clients that train in every round.
rounds: 10
clients_per_round: 5
local_steps: 16
optimizer: adam
lr: 0.003
partition:
  class_path: ClassDirichlet
  clients: 5
  alpha: 0.5
