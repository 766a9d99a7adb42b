"""Ways to write a vector in fewer bytes. `--compression` chooses one for the clients' updates."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.options.declaring import Configurable
from fedssl.options.limits import PositiveShare
from fedssl.site.weights import Weights

_TINY = torch.finfo(torch.float32).tiny
_OFFSETS = 256  # as many as one byte can tell apart


class Compression(Configurable):
    """A way to write a client's update in fewer bytes. Subclasses override `encode` and `decode`.

    The changes to all trained tensors arrive as one vector. The code may lose detail, because each
    client adds what was lost to its next update (error feedback, arXiv 1901.09847).

    Example:
        >>> import torch
        >>> import fedssl
        >>> class Signs(fedssl.Compression):
        ...     def encode(self, vector):
        ...         return {"signs": vector.sign().to(torch.int8), "scale": vector.abs().mean()}
        ...
        ...     def decode(self, code, length):
        ...         return code["signs"] * code["scale"]
        >>> Signs().decode(Signs().encode(torch.tensor([1.0, -3.0])), length=2)
        tensor([ 2., -2.])
    """

    flag_prefix = "compression."

    def __init__(self) -> None:
        pass

    def encode(self, vector: Tensor) -> Weights:
        """Returns the named tensors that travel in place of a float32 vector.

        If the vector is not finite, one of them must not be either, so that the server can tell.
        """
        raise NotImplementedError

    def decode(self, code: Weights, length: int) -> Tensor:
        """Returns the float32 vector of `length` values that a result of `encode` stands for."""
        raise NotImplementedError


class Uncompressed(Compression):
    """Sends updates as they are, in float32."""


class Int8(Compression):
    """Rounds each value of an update to one byte, which is about a quarter of its size.

    Each block of 1024 values has a scale of its own, at which its largest value becomes 127.

    Example:
        >>> import torch
        >>> import fedssl
        >>> code = fedssl.Int8().encode(torch.tensor([1.27, -0.5, 0.0]))
        >>> code["values"]
        tensor([127, -50,   0], dtype=torch.int8)
    """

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
    """Sends only the values of an update that are largest in magnitude.

    Each takes three bytes: a float16, and its offset within a block of 256 values. A count for each
    block tells which block a value belongs to.

    Args:
        keep: The share of the values that travel.

    Example:
        >>> import torch
        >>> import fedssl
        >>> top = fedssl.TopK(keep=0.5)
        >>> top.decode(top.encode(torch.tensor([0.1, -4.0, 2.0, 0.3])), length=4)
        tensor([ 0., -4.,  2.,  0.])
    """

    def __init__(self, keep: PositiveShare[float] = 0.06) -> None:
        self.keep = keep

    def encode(self, vector: Tensor) -> Weights:
        indices = vector.abs().topk(math.ceil(self.keep * len(vector)), sorted=False).indices
        indices = indices.sort().values
        values = vector[indices]
        scale = values.abs().amax().clamp(min=_TINY)
        counts = indices.new_zeros(math.ceil(len(vector) / _OFFSETS))
        return {
            "values": (values / scale).half(),
            "scale": scale[None],
            "offsets": (indices % _OFFSETS).to(torch.uint8),
            "counts": counts.index_add(0, indices // _OFFSETS, torch.ones_like(indices)).short(),
        }

    def decode(self, code: Weights, length: int) -> Tensor:
        values = code["values"].float() * code["scale"]
        blocks = torch.repeat_interleave(code["counts"].long(), output_size=len(values))
        indices = _OFFSETS * blocks + code["offsets"]
        return values.new_zeros(length).index_copy(0, indices, values)
