# adapt.yaml for a slow link: only low-rank changes and the projector travel.
config: adapt.yaml
lr: 0.003
adapter:
  class_path: LoRA
  rank: 48
  blocks: 3
