# Verifying against the cohort. Local SimCLR has its own best rate, and about the same time.
seeds: 3
budgets:
  short: --config configs/cifar10/small.yaml --rounds 100
also: [knn/accuracy, verification/accuracy]
rows:
  Local SimCLR: --method.user_verification 0 --rounds 120 --server.lr 0.025
  Federated SimCLR: ""
