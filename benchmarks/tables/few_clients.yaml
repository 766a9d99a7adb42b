# The baselines in the kind of setting that they were designed for, with halved images.
seeds: 1
budgets:
  glimpse: >-
    --config configs/cifar10/quick.yaml --config configs/parts/few_clients.yaml
    --data.image_size 16 --probe.hidden_labels true
also: [knn/accuracy, head/accuracy, rank/effective]
rows:
  BYOL with FedAvg: --config configs/parts/fedavg.yaml --method BYOL --method.target_momentum 0.9
  FedU: --config configs/baselines/fedu.yaml --method.target_momentum 0.9
  FedEMA: --config configs/baselines/fedema.yaml --method.target_momentum 0.9
  FedMoCo: >-
    --config configs/baselines/fedmoco.yaml --method.target_momentum 0.9 --method.queue_size 512
    --lr 0.002
  Hetero-SSFL: --config configs/baselines/hetero_ssfl.yaml --method.target_momentum 0.9
  Alone: --config configs/baselines/alone.yaml
  SemiFed: --config configs/baselines/semifed.yaml --algorithm.every 5
  CBAFed: --config configs/baselines/cbafed.yaml --algorithm.labelled_fits 2
