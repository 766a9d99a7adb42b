# A classifier on a pretrained encoder, which stays frozen: see docs/guides/adapt.md. Give --data.source.
encoder: facebook/dinov2-small
encoder_blocks: [8, 12]
adapter: Frozen
partition: Natural
rounds: 1
eval_every: 1000
data:
  image_size: 224
  val_fraction: 0
classifier:
  spectral: true
  self_training: 20
rank:
  images: 1000
