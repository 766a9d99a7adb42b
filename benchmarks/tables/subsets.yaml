# SAS against a random subset of the same size. Give the proxy run: --flags="--data.proxy RUN".
seeds: 3
budgets:
  quick: >-
    --config configs/cifar10/quick.yaml --method.user_vectors learned --eval_every 200
    --data.keep 0.8
rows:
  Random: --data.keep_by random
  SAS: --data.keep_by sas
