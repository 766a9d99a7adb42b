"""The package's callbacks, and in `sparsity.py` an example of one's own."""

from fedssl.callbacks import *  # noqa: F403
from fedssl.callbacks import __all__ as __all__
