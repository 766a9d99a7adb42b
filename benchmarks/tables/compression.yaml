# What compressing the updates costs, with halved images.
seeds: 3
budgets:
  glimpse: >-
    --config configs/cifar10/quick.yaml --config configs/parts/few_clients.yaml
    --config configs/parts/fedavg.yaml --data.image_size 16 --rounds 30 --local_steps 3
also: [comm/bytes_up]
rows:
  Uncompressed: ""
  Int8: --compression Int8
  TopK: --compression TopK
