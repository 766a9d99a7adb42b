# The baselines that need few clients and many steps, with halved images. Each tries both norms.
seeds: 1
budgets:
  glimpse: >-
    --config configs/cifar10/quick.yaml --config configs/parts/few_clients.yaml
    --data.image_size 16 --probe.hidden_labels true
settings:
  - GroupNorm: --norm group
    BatchNorm: --norm batch
also: [probe/val_accuracy, head/accuracy]
rows:
  BYOL with FedAvg: --config configs/parts/fedavg.yaml --method BYOL
  FedU: --config configs/baselines/fedu.yaml
  FedEMA: --config configs/baselines/fedema.yaml
  FedMoCo: --config configs/baselines/fedmoco.yaml --method.queue_size 512
  Hetero-SSFL: --config configs/baselines/hetero_ssfl.yaml
  Alone: --config configs/baselines/alone.yaml
  SemiFed: --config configs/baselines/semifed.yaml --algorithm.every 5
  CBAFed: --config configs/baselines/cbafed.yaml --algorithm.labelled_fits 2
