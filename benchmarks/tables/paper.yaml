# The grid of Louizos et al. (arXiv 2405.02081). The published figures come from a summary of the
# paper, and those under joint shift could not be checked.
seeds: 3
budgets:
  paper: --config configs/parts/paper.yaml
  quick: --config configs/cifar10/quick.yaml --method.user_vectors learned --eval_every 25
settings:
  - CIFAR-10: --config configs/parts/cifar10.yaml
    CIFAR-100: --config configs/parts/cifar100.yaml
    TinyImageNet: --config configs/parts/tiny_imagenet.yaml
  - label skew: --config configs/parts/label_skew.yaml
    covariate shift: --config configs/parts/covariate_shift.yaml
    joint shift: --config configs/parts/joint_shift.yaml
  - no labels: ""
    10% labels: --config configs/parts/few_labels.yaml
rows:
  Local SimCLR: --method.user_verification 0
  Federated SimCLR: ""
published:
  CIFAR-10, label skew, no labels: {Local SimCLR: 79.4, Federated SimCLR: 85.0}
  CIFAR-10, label skew, 10% labels: {Local SimCLR: 74.5, Federated SimCLR: 78.0}
  CIFAR-10, covariate shift, no labels: {Local SimCLR: 74.3, Federated SimCLR: 73.8}
  CIFAR-10, joint shift, no labels: {Local SimCLR: 71.0, Federated SimCLR: 74.8}
  CIFAR-100, label skew, no labels: {Local SimCLR: 42.2, Federated SimCLR: 48.5}
  CIFAR-100, covariate shift, no labels: {Local SimCLR: 41.2, Federated SimCLR: 39.5}
