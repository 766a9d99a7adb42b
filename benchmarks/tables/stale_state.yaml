# What a client's stale state costs when 5 of 100 train in a round, with halved images.
seeds: 1
budgets:
  glimpse: >-
    --config configs/cifar10/quick.yaml --data.image_size 16 --rounds 50
    --method.user_verification 0
also: [knn/accuracy, rank/effective]
rows:
  MoCo: --method MoCo
  MoCo with a reset target: --method MoCo --method.target_state reset
