# Kernel-InfoNCE on pooled data (arXiv 2303.15103). The authors tuned each row's rate, temperature
# and mixture, and their values could not be found, so these are their code's defaults. Of the
# published figures, only SimCLR's and Simple Sum's could be checked, in a review of the paper.
seeds: 3
budgets:
  paper: --config configs/parts/kernel_paper.yaml
  quick: --config configs/cifar10/quick.yaml --centralized --server FedAvg
settings:
  - CIFAR-10: --config configs/parts/cifar10.yaml
    CIFAR-100: --config configs/parts/cifar100.yaml
rows:
  SimCLR: --method SimCLR
  Laplacian: --method KernelInfoNCE --method.gamma 1
  Gamma 0.5: --method KernelInfoNCE --method.gamma 0.5
  Concatenation Sum: --method KernelInfoNCE --method.mixture concatenation
  Simple Sum: --method KernelInfoNCE --method.mixture loss_sum
published:
  CIFAR-10: {SimCLR: 90.6, Laplacian: 91.1, Gamma 0.5: 91.2, Concatenation Sum: 91.3, Simple Sum: 91.7}
  CIFAR-100: {SimCLR: 66.3, Laplacian: 66.1, Gamma 0.5: 65.7, Concatenation Sum: 68.5, Simple Sum: 68.6}
