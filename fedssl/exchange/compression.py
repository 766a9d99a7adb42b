"""Ways to write a vector in fewer bytes. `--compression` chooses one for the clients' updates."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.options.declaring import Configurable
from fedssl.options.limits import PositiveShare
from fedssl.site.weights import Weights

_TINY = torch.finfo(torch.float32).tiny


class Compression(Configurable):
    """It may lose detail, as a client adds what was lost to its next update."""

    flag_prefix = "compression."

    def __init__(self) -> None:
        pass

    def encode(self, vector: Tensor) -> Weights:
        """The tensors that travel. If the vector is not finite, one of them must not be."""
        raise NotImplementedError

    def decode(self, code: Weights, length: int) -> Tensor:
        raise NotImplementedError


class Uncompressed(Compression):
    """Updates travel as float32."""


class Int8(Compression):
    """A byte for each value, and a scale for each block of them."""

    block = 1024

    def encode(self, vector: Tensor) -> Weights:
        blocks = F.pad(vector, (0, -len(vector) % self.block)).view(-1, self.block)
        scales = (blocks.abs().amax(dim=1, keepdim=True) / 127).clamp(min=_TINY)
        values = (blocks / scales).round().to(torch.int8)
        return {"values": values.flatten()[: len(vector)], "scales": scales}

    def decode(self, code: Weights, length: int) -> Tensor:
        blocks = F.pad(code["values"].float(), (0, -length % self.block)).view(-1, self.block)
        return (blocks * code["scales"]).flatten()[:length]


class TopK(Compression):
    """The largest values, at three bytes each: a float16, and its place in a block of 256.

    Args:
        keep: The share of the values that travel.
    """

    def __init__(self, keep: PositiveShare[float] = 0.06) -> None:
        self.keep = keep

    def encode(self, vector: Tensor) -> Weights:
        places = vector.abs().topk(math.ceil(self.keep * len(vector)), sorted=False).indices
        places = places.sort().values
        values = vector[places]
        scale = values.abs().amax().clamp(min=_TINY)
        counts = places.new_zeros(math.ceil(len(vector) / 256))
        return {
            "values": (values / scale).half(),
            "scale": scale[None],
            "offsets": (places % 256).to(torch.uint8),
            "counts": counts.index_add(0, places // 256, torch.ones_like(places)).short(),
        }

    def decode(self, code: Weights, length: int) -> Tensor:
        values = code["values"].float() * code["scale"]
        blocks = torch.repeat_interleave(code["counts"].long(), output_size=len(values))
        return values.new_zeros(length).index_copy(0, 256 * blocks + code["offsets"], values)
