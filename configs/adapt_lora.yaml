# adapt.yaml for a slow link: only low-rank changes and the projector travel.
config: adapt.yaml
lr: 0.005
adapter:
  class_path: LoRA
  rank: 48
  blocks: 3
