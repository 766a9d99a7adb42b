# Masks from a few outlined images, on a frozen DINOv2: see docs/guides/masks.md. Give --data.source.
encoder: facebook/dinov2-small
adapter: Frozen
task: Masks
partition: Natural
rounds: 1
keep_best: null
data:
  image_size: 336
  val_fraction: 0
  unlabelled: 200 # of each site; only --classifier.self_training reads them
