# The search behind configs/cifar10/small.yaml, on short runs with halved images.
program: train.py
method: grid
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
    values: [0, 0.5, 2]
  server.lr:
    values: [0.01, 0.025]
