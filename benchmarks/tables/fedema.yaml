# Tables 1 and 3 of the FedEMA paper (arXiv 2204.04385): five clients with disjoint classes.
seeds: 3
budgets:
  paper: --config configs/parts/fedema_paper.yaml
  quick: --config configs/cifar10/quick.yaml --config configs/parts/fedavg.yaml
settings:
  - CIFAR-10: >-
      --config configs/parts/cifar10.yaml
      --partition KClasses --partition.clients 5 --partition.classes 2
    CIFAR-100: >-
      --config configs/parts/cifar100.yaml
      --partition KClasses --partition.clients 5 --partition.classes 20
rows:
  FedBYOL: --method BYOL
  FedSimCLR: --method SimCLR --method.temperature 0.07
  # The authors sum the two directions of MoCo, where ours takes their mean.
  FedMoCo v2: --method MoCo --method.hidden_dim 512 --method.projection_dim 128
  FedU: --config configs/baselines/fedu.yaml
  FedEMA: --config configs/baselines/fedema.yaml
  Alone: --method BYOL --config configs/baselines/alone.yaml
  Pooled: --method BYOL --config configs/baselines/pooled.yaml
published:
  CIFAR-10:
    {FedBYOL: 79.44, FedSimCLR: 78.09, FedMoCo v2: 79.14, FedU: 80.52, FedEMA: 83.34, Alone: 74.95, Pooled: 90.46}
  CIFAR-100:
    {FedBYOL: 57.51, FedSimCLR: 55.58, FedMoCo v2: 57.47, FedU: 57.21, FedEMA: 61.78, Alone: 52.37, Pooled: 65.54}
