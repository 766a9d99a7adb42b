rounds: 3
image_budget: null
centralized: false
eval_every: 50
stop_after: '1'
keep_best: auto
report: false
accelerator: cpu
devices: null
num_nodes: null
rank_timeout: 6h
secure_aggregation: false
secure_threshold: 0.6
clients_per_round: 2
participation: null
dropout: 0.0
stragglers: 0.0
faulty: 0.0
fault: scaled
fault_scale: 10.0
drop_nonfinite: false
batch_size: 8
local_epochs: 1
local_steps: null
precision: 32-true
compile: auto
parallel: clients
seed: 0
encoder: tiny_cnn
pretrained: false
encoder_weights: null
norm: group
lr: 0.01
optimizer: lars
momentum: 0.0
weight_decay: 0.0
gradient_clip: null
schedule: constant
warmup: 0
callbacks: []
method:
  class_path: MoCo
  temperature: 0.2
  queue_size: 8
  gamma: null
  mixture_weight: 1.0
  gaussian_temperature: 0.3
  fresh_queue: true
  target_momentum: 0.99
  target_state: null
  frozen_statistics: false
  user_verification: 1.0
  user_temperature: 1.0
  user_vectors: cohort
  user_images: 32
  label_weight: 1.0
  label_norm: true
  label_contrast: 1.0
  label_share: true
  hidden_dim: 8
  projection_dim: 4
  head_norm: null
  whole_patches: true
  head_warmup: 0
  head_lr: null
  lars_trust: 0.001
adapter:
  class_path: Full
data:
  source: deep
  limit: 48
  image_size: 16
  val_fraction: 0.1
  seed: 0
  root: ~/.cache/fedssl
  download: false
  label_fraction: 0.5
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
  channels: 3
  range:
  - 0.0
  - 2979.0
  fit: crop
  encoding: null
  size_multiple: 1
  legacy: false
views:
  crop_min: 0.2
  crop_max: 1.0
  flip: 0.5
  vertical_flip: 0.0
  turn: 0.0
  jitter: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grey: 0.2
  blur: 0.0
partition:
  class_path: IID
  clients: 2
  seed: null
algorithm:
  class_path: Average
  weighting: null
server:
  class_path: FedAvg
  lr: 1.0
  schedule: constant
  warmup: 0
compression:
  class_path: Uncompressed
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
classifier:
  enabled: true
  steps: 30
  alone: null
  self_training: 0
rank:
  images: 25600
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
  group: null
