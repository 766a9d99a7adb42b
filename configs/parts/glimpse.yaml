# Over configs/cifar10/small.yaml: under a minute of one core, to compare many settings.
rounds: 60
data:
  image_size: 16
server:
  warmup: 5
probe:
  labels: 10000
