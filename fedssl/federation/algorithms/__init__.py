"""What clients and server exchange, and how it is combined: one algorithm a file."""

from fedssl.federation.algorithms.average import Average, FederationView
from fedssl.federation.algorithms.fedprox import FedProx
from fedssl.federation.algorithms.robust import Median, TrimmedMean
from fedssl.federation.algorithms.scaffold import Scaffold

__all__ = ["Average", "FedProx", "FederationView", "Median", "Scaffold", "TrimmedMean"]
