# Self-supervision with a few labels against those labels alone. The probe sees only them too.
seeds: 1
budgets:
  glimpse: --config configs/cifar10/small.yaml --config configs/parts/glimpse.yaml
settings:
  - 1% of labels: --data.label_fraction 0.01
    10% of labels: --data.label_fraction 0.1
also: [head/accuracy]
rows:
  Supervised: --method Supervised --method.user_verification 0
  Supervised at a lower rate: --method Supervised --method.user_verification 0 --server.lr 0.008
  Federated SimCLR with labels: ""
