# Defects from good images alone, on a frozen DINOv2: see docs/guides/defects.md. Give --data.source.
encoder: facebook/dinov2-small
encoder_blocks: 9
adapter: Frozen
task: Defects
partition: Natural
rounds: 1
keep_best: null
data:
  image_size: 224
  val_fraction: 0
