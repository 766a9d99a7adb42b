"""What happens to an update between client and server: one small step a file."""

from fedssl.exchange.steps.base import Replies, Reply, ServerSide, Total, UpdateStep
from fedssl.exchange.steps.clipping import Bounding, Clipping
from fedssl.exchange.steps.noise import Noise
from fedssl.exchange.steps.sums import WeightedMean

__all__ = [
    "Bounding",
    "Clipping",
    "Noise",
    "Replies",
    "Reply",
    "ServerSide",
    "Total",
    "UpdateStep",
    "WeightedMean",
]
