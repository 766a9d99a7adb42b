# Under FedAdam its projections partly collapse on the demo set; docs/results/methods.md has the figures.
config: ../parts/fedavg.yaml
method: SimSiam
lr: 0.5
