# The settings of small.yaml under every shift, and with several steps. The first two rows differ
# only in the verification loss.
seeds: 3
budgets:
  glimpse: >-
    --config configs/cifar10/small.yaml --config configs/parts/glimpse.yaml
    --precision bf16 --report false
settings:
  - label skew: ""
    covariate shift: --config configs/parts/covariate_shift.yaml
    joint shift: --config configs/parts/joint_shift.yaml
    IID: --partition IID
    4 steps: --local_steps 4 --rounds 50 --server.beta1 0.6
    10 steps: --local_steps 10 --rounds 20 --server.beta1 0.6 --server.warmup 2
also: [verification/accuracy]
rows:
  Federated SimCLR: ""
  Local SimCLR: --method.user_verification 0
  Local SimCLR with its own settings: >-
    --method.user_verification 0 --method.temperature 0.1 --method.hidden_dim 128
    --views.crop_min 0.3 --views.jitter 0.8 --views.grey 0.2
