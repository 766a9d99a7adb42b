# A pretrained encoder, adapted across site folders on a CPU: see docs/adapt.md. Give --data.source.
encoder: facebook/dinov2-small
encoder_blocks: 8
adapter:
  class_path: LastBlocks
  blocks: 3
# The labels choose among these. The larger costs too much to adapt on a CPU.
candidates:
  - {encoder_blocks: 8, data.image_size: 70, rounds: 40}
  - {encoder_blocks: 12, data.image_size: 224, rounds: 1, adapter: Frozen, data.unlabelled: 4000}
partition: Natural
rounds: 40
local_steps: 2
batch_size: 24
optimizer: adamw
lr: 0.0003
schedule: cosine
server:
  class_path: FedAvgM
  momentum: 0.5
data:
  image_size: 70
  val_fraction: 0
method:
  temperature: 0.15
  hidden_dim: 512
  projection_dim: 128
  head_norm: batch
  head_warmup: 0
classifier:
  self_training: 5
rank:
  images: 1000
# No view mirrors or turns an image, so they suit writing and photographs as well as scans.
views:
  crop_min: 0.5
  flip: 0.0
  brightness: 0.2
  contrast: 0.2
  saturation: 0.2
  hue: 0.0
  grey: 0.0
