"""Differential privacy for each client's whole data: the options, the noise and its accounting."""
