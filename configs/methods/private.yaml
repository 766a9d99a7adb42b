# Privacy is affordable only with many clients a round: see configs/cifar10/private.yaml.
privacy:
  epsilon: 8
  clip: 0.1
