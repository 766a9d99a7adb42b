# Over configs/cifar10/small.yaml: about a minute of one core, to compare many settings.
rounds: 100
eval_every: 1000
server:
  warmup: 5
probe:
  labels: 10000
