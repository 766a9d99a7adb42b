# The recipe for one core. The federated rows have their own best settings, and about the same time.
seeds: 3
budgets:
  small: --report false
also: [knn/accuracy, verification/accuracy]
rows:
  Pooled SimCLR: --config configs/cifar10/small.yaml --centralized true
  Local SimCLR: --config configs/cifar10/small_local.yaml
  Federated SimCLR: --config configs/cifar10/small.yaml --secure_aggregation true
