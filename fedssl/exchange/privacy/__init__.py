"""Differential privacy for whole clients: the options, and the account of a run's sums."""
