"""What happens to an update between client and server: one small step a file."""

from fedssl.federation.update_steps.base import Replies, ServerSide, Total, UpdateStep
from fedssl.federation.update_steps.clipping import Clipping
from fedssl.federation.update_steps.noise import Noise
from fedssl.federation.update_steps.weighting import WeightedMean

__all__ = ["Clipping", "Noise", "Replies", "ServerSide", "Total", "UpdateStep", "WeightedMean"]
