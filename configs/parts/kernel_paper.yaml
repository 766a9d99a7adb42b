# The defaults of the kernel-InfoNCE authors' code (arXiv 2303.15103). A round is an epoch.
centralized: true
server: FedAvg
encoder: resnet50
norm: batch
rounds: 400
eval_every: 50
clients_per_round: 100
batch_size: 128
optimizer: adam
lr: 0.001
weight_decay: 1e-6
schedule: cosine
warmup: 10
data:
  val_fraction: 0.0
method:
  temperature: 0.1
  head_norm: batch
