# The search behind configs/cifar10/small.yaml, on short runs.
program: train.py
method: random
run_cap: 24
metric:
  name: probe/val_accuracy # never the test set
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=configs/cifar10/small.yaml
  - --config=configs/parts/glimpse.yaml
  - ${args}
parameters:
  method.user_verification:
    values: [0, 2, 6]
  method.temperature:
    values: [0.1, 0.2, 0.5]
  encoder:
    values: [small_cnn, medium_cnn]
  views.crop_min:
    values: [0.3, 0.5, 0.7]
  views.jitter:
    values: [0.3, 0.8]
  views.grey:
    values: [0.05, 0.2]
  server.lr:
    values: [0.01, 0.025, 0.05]
  server.schedule:
    values: [constant, linear]
