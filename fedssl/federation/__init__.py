"""Federated training: the round, the algorithms that decide what is sent, and the server's step.

Start with round.py, which has one round from top to bottom. `Federated` holds the options of a run
and needs no images. Its subclass `Federation` has the images, and simulates the clients.
"""

from fedssl.exchange.compression import Compression, Int8, TopK, Uncompressed
from fedssl.exchange.privacy.settings import Privacy
from fedssl.exchange.uploads import Uploads
from fedssl.federation.algorithms.average import Average, FederationView
from fedssl.federation.algorithms.fedbuff import FedBuff
from fedssl.federation.algorithms.fedprox import FedProx
from fedssl.federation.algorithms.robust import Median, TrimmedMean
from fedssl.federation.algorithms.scaffold import Scaffold
from fedssl.federation.federated import Federated
from fedssl.federation.federation import Federation
from fedssl.federation.muon import FedMuon
from fedssl.federation.pooled import Pooled
from fedssl.federation.round import Round
from fedssl.federation.servers import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi, Server
from fedssl.site.messages import Client, Message, Update, nest, unnest
from fedssl.site.site import Site
from fedssl.site.weights import RunningMean, Weights, difference, norm, trained_parameters

__all__ = [
    "Average",
    "Client",
    "Compression",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedMuon",
    "FedProx",
    "FedYogi",
    "Federated",
    "Federation",
    "FederationView",
    "Int8",
    "Median",
    "Message",
    "Pooled",
    "Privacy",
    "Round",
    "RunningMean",
    "Scaffold",
    "Server",
    "Site",
    "TopK",
    "TrimmedMean",
    "Uncompressed",
    "Update",
    "Uploads",
    "Weights",
    "difference",
    "nest",
    "norm",
    "trained_parameters",
    "unnest",
]
