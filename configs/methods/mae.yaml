method: MAE
encoder: tiny_vit
views:
  jitter: 0.0
  grey: 0.0
