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
lr: 0.001
schedule: cosine
server:
  class_path: FedAvgM
  momentum: 0.5
data:
  image_size: 64
method:
  temperature: 0.3
  hidden_dim: 512
  projection_dim: 128
  head_warmup: 0
# For images with no upright, whose colour matters. For photographs, set turn to 0.
views:
  crop_min: 0.3
  turn: 1.0
  brightness: 0.2
  contrast: 0.2
  saturation: 0.2
  hue: 0.0
  grey: 0.0
