# Every method on the demo set, against its own untrained probe.
seeds: 1
budgets:
  short: --rounds 40 --eval_every 40
  demo: --eval_every 60
also: [knn/accuracy, head/accuracy, rank/effective]
rows:
  SimCLR: --config configs/methods/simclr.yaml
  KernelInfoNCE: --config configs/methods/kernel_infonce.yaml
  SpectralCL: --config configs/methods/spectral.yaml
  SimSiam: --config configs/methods/simsiam.yaml
  BYOL: --config configs/methods/byol.yaml --method.target_state local
  SogCLR: --config configs/methods/sogclr.yaml
  ISogCLR: --config configs/methods/isogclr.yaml
  MoCo: --config configs/methods/moco.yaml
  MoCo with kernels: --config configs/methods/moco_kernel.yaml
  BarlowTwins: --config configs/methods/barlow_twins.yaml
  VICReg: --config configs/methods/vicreg.yaml
  DINO: --config configs/methods/dino.yaml
  MAE: --config configs/methods/mae.yaml
  FedProx: --config configs/methods/fedprox.yaml
  Scaffold: --config configs/methods/scaffold.yaml
  Private at epsilon 8: --config configs/methods/private.yaml
  Private without the noise: --config configs/methods/private.yaml --privacy.noise_multiplier 0
  Supervised on few labels: --config configs/methods/supervised.yaml
  SimCLR with few labels: --data.label_fraction 0.1
  Federated SimCLR with few labels: --data.label_fraction 0.1 --method.user_verification 1
  SpectralCL with few labels: --data.label_fraction 0.1 --method SpectralCL
  SimSiam with few labels: --data.label_fraction 0.1 --method SimSiam
  SimCLR with dropout 0.5: --dropout 0.5
