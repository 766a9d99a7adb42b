# The options that were tuned for configs/cifar10/small.yaml, on short runs.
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
    values: [0, 2, 3, 12]
  method.temperature:
    values: [0.1, 0.2]
  method.hidden_dim:
    values: [64, 128]
  views.crop_min:
    values: [0.3, 0.5, 0.6]
  views.growth:
    values: [0.4, 0.6, 0.95]
  server.lr:
    values: [0.02, 0.025, 0.03]
  server.beta1:
    values: [0.7, 0.8, 0.9]
  server.weight_decay:
    values: [0, 0.1, 0.3]
