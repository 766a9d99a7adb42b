# The baselines that need few clients and many steps, with halved images. Each gets the same two rates.
seeds: 1
budgets:
  glimpse: >-
    --config configs/cifar10/quick.yaml --config configs/parts/few_clients.yaml
    --data.image_size 16 --probe.hidden_labels true --rounds 16
settings:
  - rate 0.003: --lr 0.003
    rate 0.001: --lr 0.001
also: [probe/val_accuracy, head/accuracy]
rows:
  BYOL with FedAvg: --config configs/parts/fedavg.yaml --method BYOL --method.target_momentum 0.9
  FedU: --config configs/baselines/fedu.yaml --method.target_momentum 0.9
  FedEMA: --config configs/baselines/fedema.yaml --method.target_momentum 0.9
  FedMoCo: --config configs/baselines/fedmoco.yaml --method.target_momentum 0.9 --method.queue_size 512
  Hetero-SSFL: --config configs/baselines/hetero_ssfl.yaml --method.target_momentum 0.9
  Alone: --config configs/baselines/alone.yaml
  SemiFed: --config configs/baselines/semifed.yaml --algorithm.every 5
  CBAFed: --config configs/baselines/cbafed.yaml --algorithm.labelled_fits 2
