"""The public home of the Gaussian mechanism's noise scales, also known as `fedssl.privacy`.

The functions are defined in `fedssl.exchange`, because the heads need them too, and may not import
this package.
"""

from fedssl.exchange.privacy.gaussian import classical_gaussian_sigma, exact_gaussian_sigma

__all__ = ["classical_gaussian_sigma", "exact_gaussian_sigma"]
