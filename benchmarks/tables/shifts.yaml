# One setting of cohort verification under every shift. The rows differ only in that loss.
seeds: 1
budgets:
  glimpse: --config configs/cifar10/small.yaml --config configs/parts/glimpse.yaml
settings:
  - label skew: ""
    covariate shift: --config configs/parts/covariate_shift.yaml
    joint shift: --config configs/parts/joint_shift.yaml
    IID: --partition IID
  - 1 step: ""
    10 steps: --local_steps 10 --rounds 20 --server.warmup 2
also: [verification/accuracy]
rows:
  Local SimCLR: --method.user_verification 0
  Federated SimCLR: ""
