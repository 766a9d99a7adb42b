# The published baselines on CIFAR-10 with label skew. Every probe gets the same labels.
seeds: 1
budgets:
  quick: --config configs/cifar10/quick.yaml --probe.hidden_labels true --eval_every 200
  paper: --config configs/cifar10/label_skew.yaml --probe.hidden_labels true
also: [head/accuracy, comm/bytes_up, comm/bytes_down, time/round_s]
rows:
  SimCLR with FedAvg: --config configs/parts/fedavg.yaml
  BYOL with FedAvg: --config configs/parts/fedavg.yaml --method BYOL --method.target_state local
  Alone: --config configs/baselines/alone.yaml
  Pooled: --config configs/baselines/pooled.yaml
  FedU: --config configs/baselines/fedu.yaml --method.target_state local
  FedEMA: --config configs/baselines/fedema.yaml --method.target_state local --algorithm.reset_absent false
  FedCA: --config configs/baselines/fedca.yaml
  FedMoCo: --config configs/baselines/fedmoco.yaml
  FeatARC: --config configs/baselines/featarc.yaml
  Hetero-SSFL: --config configs/baselines/hetero_ssfl.yaml --method.target_state local
  FedSC: --config configs/baselines/fedsc.yaml
  Orchestra: --config configs/baselines/orchestra.yaml
  L-DAWA: --config configs/baselines/ldawa.yaml
  SemiFed: --config configs/baselines/semifed.yaml
  CBAFed: --config configs/baselines/cbafed.yaml
