# small.yaml on halved images, with one budget for any method: under a minute of one core.
config: small.yaml
encoder: small_cnn
image_budget: 48000
eval_every: 1000
report: false
data:
  image_size: 16
views:
  first_scale: 1
  growth: 0.7
server:
  warmup: 5
probe:
  labels: 10000
rank:
  images: 1000
classifier:
  enabled: false
knn:
  k: 0
