# A pretrained encoder, adapted across site folders on a CPU: see docs/adapt.md. Give --data.source.
encoder: facebook/dinov2-small
encoder_blocks: 8
adapter:
  class_path: LastBlocks
  blocks: 3
# The labels choose among these. The larger costs too much to adapt on a CPU.
candidates:
  - {encoder_blocks: 8, data.image_size: 112, rounds: 60}
  - {encoder_blocks: 12, data.image_size: 224, rounds: 1, adapter: Frozen, data.unlabelled: 4000}
partition: Natural
rounds: 60
eval_every: 1000
# The sites send one gradient a round, and the server's optimiser does the rest.
local_steps: 1
batch_size: 16
optimizer: sgd
lr: 0.1
server:
  class_path: FedMuon
  lr: 0.0006
  beta1: 0.8
  warmup: 5
  schedule: linear
data:
  image_size: 112
  val_fraction: 0
method:
  temperature: 0.1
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
  first_scale: 0.625 # a crop at 70 pixels has about the scale of the whole image at 112
  growth: null
  crop_min: 0.25
  flip: 0.0
  brightness: 0.2
  contrast: 0.2
  saturation: 0.2
  hue: 0.0
  grey: 0.0
