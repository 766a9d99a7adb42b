"""What happens to an update between client and server: one small step a file."""

from fedssl.exchange.steps.base import Replies, ServerSide, Total, UpdateStep
from fedssl.exchange.steps.clipping import Bounding, Clipping
from fedssl.exchange.steps.noise import Noise
from fedssl.exchange.steps.weighting import WeightedMean

__all__ = [
    "Bounding",
    "Clipping",
    "Noise",
    "Replies",
    "ServerSide",
    "Total",
    "UpdateStep",
    "WeightedMean",
]
