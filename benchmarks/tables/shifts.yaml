# One setting of cohort verification under every shift. Both rows have the same rounds.
seeds: 1
budgets:
  glimpse: --config configs/cifar10/small.yaml --config configs/parts/glimpse.yaml
  small: --config configs/cifar10/small.yaml
settings:
  - label skew: ""
    covariate shift: --config configs/parts/covariate_shift.yaml
    joint shift: --config configs/parts/joint_shift.yaml
    IID: --partition IID
    CIFAR-100: --data.source cifar100
  - 1 step: ""
    10 steps: --local_steps 10
also: [knn/accuracy, verification/accuracy]
rows:
  Local SimCLR: --method.user_verification 0
  Federated SimCLR: ""
