# The recipe for one core. Each row has its own best settings, and about the same time.
seeds: 3
budgets:
  small: --report false
also: [knn/accuracy, verification/accuracy]
rows:
  Local SimCLR: --config configs/cifar10/small_local.yaml
  Federated SimCLR: --config configs/cifar10/small.yaml --secure_aggregation true
