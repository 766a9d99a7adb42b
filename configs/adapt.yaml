# A pretrained encoder, adapted across site folders on a CPU: see docs/adapt.md. Give --data.source.
encoder: timm/resnet18.a1_in1k
adapter:
  class_path: LastBlocks
  blocks: 3
partition: Natural
rounds: 40
local_steps: 2
batch_size: 24
optimizer: adamw
lr: 0.0007
schedule: cosine
server:
  class_path: FedAvgM
  momentum: 0.75
data:
  image_size: 64
method:
  temperature: 0.12
  hidden_dim: 512
  projection_dim: 128
  head_warmup: 0
classifier:
  self_training: 5
# For images with no upright, whose colour matters. For photographs, set turn to 0.
views:
  crop_min: 0.3
  turn: 1.0
  jitter: 0.3
  brightness: 0.1
  contrast: 0.1
  saturation: 0.1
  hue: 0.0
  grey: 0.0
