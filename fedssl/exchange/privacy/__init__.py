"""Differential privacy for whole clients: the options, and the account of a run's sums."""

from fedssl.exchange.privacy.account import Account
from fedssl.exchange.privacy.settings import Privacy

__all__ = ["Account", "Privacy"]
