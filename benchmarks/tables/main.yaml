# The table that opens docs/results.md. LabelSkew's alpha is ten times the Dirichlet parameter of
# each of ten classes. The writers' digits are a folder under --data, with a client column.
seeds: 3
budgets:
  halved: --config configs/cifar10/halved.yaml --method.user_verification 0
settings:
  - Dirichlet 0.1: --partition.alpha 1
    Dirichlet 0.01: --partition.alpha 0.1
    Dirichlet 0.5: --partition.alpha 5
    IID: --partition IID
    Covariate shift: --config configs/parts/covariate_shift.yaml
    Writers: --data.source writers --partition Natural --views.flip 0
    4 local steps: --partition.alpha 1 --local_steps 4 --server.beta1 0.6 --server.warmup 2 --eval_every 5
    10 local steps: --partition.alpha 1 --local_steps 10 --server.beta1 0.6 --server.warmup 1 --eval_every 2
rows:
  Pooled SimCLR: --centralized true
  Alone: --config configs/baselines/alone.yaml --algorithm.scored 3
  Supervised: --method Supervised --data.label_fraction 1
  SimCLR with FedAvg: --server FedAvg
  SimCLR: ""
  Learned vectors: --method.user_vectors learned
  Cohort means: --method.user_vectors cohort --method.user_temperature 0.2
  Moments: --method.user_vectors moments
  Spectral: --method SpectralCL --method.hidden_dim 256
  SimSiam: --method SimSiam --method.hidden_dim 256
  Kernel-InfoNCE: --method KernelInfoNCE
  VICReg with cohort statistics: --method VICReg --method.statistics cohort --method.hidden_dim 256
  FedSC: --method SharedSpectral --algorithm FedSC --method.hidden_dim 256
  Orchestra: --method ClusterPrediction --algorithm Orchestra --method.hidden_dim 256
  FedEMA: --method BYOL --algorithm FedEMA --method.hidden_dim 256
  L-DAWA: --algorithm LDAWA
# The rows of each section, where it lacks some.
only:
  Dirichlet 0.01: &first_two_groups SimCLR|Alone|Supervised|vectors|means|Moments
  Dirichlet 0.5: *first_two_groups
  IID: *first_two_groups
  Covariate shift: *first_two_groups
  Writers: ^(Pooled SimCLR|SimCLR|Moments)$
  4 local steps: ^(SimCLR|Moments)$
  10 local steps: ^(SimCLR|Moments)$
# Each row takes the best of its trials on the validation split, in the first section at seed 0.
trials:
  Pooled SimCLR: &simclr
    - --server.lr 0.01
    - --server.lr 0.02
    - --server.lr 0.04
    - --server.lr 0.02 --method.temperature 0.1 --views.crop_min 0.4 --views.jitter 0.8
  Alone:
    - --lr 0.1
    - --lr 0.5
    - --optimizer adam --lr 0.001
    - --optimizer adam --lr 0.003 --local_steps 4
  Supervised: [--server.lr 0.005, --server.lr 0.01, --server.lr 0.02, --server.lr 0.04]
  SimCLR with FedAvg:
    - --lr 0.3
    - --lr 1
    - --optimizer adam --lr 0.003
    - --optimizer adam --lr 0.003 --local_steps 4
  SimCLR: *simclr
  Learned vectors:
    - --method.user_verification 1 --server.lr 0.02
    - --method.user_verification 1 --server.lr 0.02 --method.user_temperature 0.2
    - --method.user_verification 1 --server.lr 0.04 --method.user_temperature 0.2
    - --method.user_verification 3 --server.lr 0.02 --method.user_temperature 0.2
  Cohort means: &verified
    - --method.user_verification 1 --server.lr 0.02
    - --method.user_verification 3 --server.lr 0.01
    - --method.user_verification 3 --server.lr 0.02
    - --method.user_verification 3 --server.lr 0.04
  Moments: *verified
  Spectral:
    - --server.lr 0.01
    - --server.lr 0.025
    - --server.lr 0.01 --method.head_norm none
    - --server.lr 0.025 --method.head_norm none
  SimSiam: &servers
    - --server.lr 0.007
    - --server.lr 0.02
    - --server FedAvg --lr 0.3
    - --server FedAvg --optimizer adam --lr 0.003 --local_steps 4
  Kernel-InfoNCE:
    - --server.lr 0.01
    - --server.lr 0.02
    - --server.lr 0.04
    - --server.lr 0.02 --method.temperature 0.2 --views.crop_min 0.4 --views.jitter 0.8
  VICReg with cohort statistics:
    - --server.lr 0.01
    - --server.lr 0.02
    - --server.lr 0.04
    - --server.lr 0.02 --method.projection_dim 256
  FedSC: *servers
  Orchestra: *servers
  FedEMA: *servers
  L-DAWA: *servers
# Curves against bytes. The first section is measured more often for them.
figure:
  rows: [SimCLR, Moments]
  sections: {Dirichlet 0.1: 1 local step, 4 local steps: 4 local steps, 10 local steps: 10 local steps}
  flags: --eval_every 20
