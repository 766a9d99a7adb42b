# Federated SimCLR after Louizos et al. (arXiv 2405.02081). The paper's full text and code could not
# be checked, so these values approximate its setting.
# For Local SimCLR, add --method.user_verification 0.
encoder: resnet18
norm: group
rounds: 10000
eval_every: 500
clients_per_round: 10
local_epochs: 1
batch_size: 128
optimizer: sgd
lr: 0.1
data:
  val_fraction: 0.0
method:
  class_path: SimCLR
  temperature: 0.5
  user_verification: 1.0
  user_vectors: learned
server:
  class_path: FedAdam
  lr: 0.001
