# fedssl sweep configs/sweeps/faults.yaml: do robust aggregates still learn beside faulty clients?
program: train.py
method: grid
metric:
  name: probe/val_accuracy
  goal: maximize
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --encoder=tiny_cnn
  - --data.image_size=16
  - --method.temperature=0.2
  - --method.hidden_dim=256
  - --method.projection_dim=64
  - --partition.clients=10
  - --rounds=60
  - --eval_every=60
  - --local_steps=1
  - --batch_size=32
  - --server.lr=0.005
  - --fault_scale=-10
  - --probe.labels=1000
  - --rank.images=1000
  - --report=false
  - ${args}
parameters:
  seed:
    values: [0, 1]
  algorithm:
    values: [Average, Median, TrimmedMean]
  faulty:
    values: [0, 0.2]
