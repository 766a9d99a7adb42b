rounds: 3
centralized: false
eval_every: 20
stop_after: '1'
report: false
accelerator: cpu
devices: null
num_nodes: null
clients_per_round: 2
dropout: 0.0
batch_size: 8
local_epochs: 1
local_steps: null
precision: 32-true
compile: auto
parallel: clients
seed: 0
encoder: tiny_cnn
pretrained: false
norm: group
lr: 0.01
optimizer: sgd
momentum: 0.0
weight_decay: 0.0
schedule: constant
warmup: 0
callbacks: []
method:
  class_path: BYOL
  target_momentum: 0.99
  user_verification: 0.0
  user_temperature: 1.0
  label_weight: 1.0
  label_contrast: 1.0
  hidden_dim: 8
  projection_dim: 4
  head_norm: null
data:
  source: demo
  limit: 48
  image_size: 16
  val_fraction: 0.1
  seed: 0
  root: ~/.cache/fedssl
  download: false
  label_fraction: 0.0
  labels_by: image
  public_fraction: 0.0
  public_source: null
  keep: 1.0
  keep_by: sas
  proxy: null
  sites: false
  classes: null
  skip_corrupt: false
  cache: auto
views:
  crop_min: 0.6
  crop_max: 1.0
  flip: 0.0
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2
  blur: 0.0
partition:
  class_path: LabelSkew
  alpha: 0.1
  clients: 3
  seed: null
algorithm:
  class_path: Average
  weighting: null
server:
  class_path: FedAvg
  lr: 1.0
  schedule: constant
  warmup: 0
privacy:
  noise_multiplier: null
  epsilon: null
  clip: 1.0
  delta: 1.0e-05
  accountant: rdp
  adaptive: false
  quantile: 0.5
  clip_lr: 0.2
  count_noise: null
  seed: null
probe:
  labels: null
  l2: 0.001
  hidden_labels: false
knn:
  k: 20
rank:
  images: 25600
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
  group: null
