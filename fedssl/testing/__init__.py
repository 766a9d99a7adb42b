"""The contract test, which users can run on their own subclasses. It needs pytest."""

from fedssl.testing.contract import contract_test

__all__ = ["contract_test"]
