"""L-DAWA (arXiv 2307.07393), as in the authors' code."""

from typing import Any

from torch import Tensor

from fedssl.federation import Average, Round, Update, Uploads, Weights
from fedssl.options.limits import NonNegative


class LDAWA(Average):
    """Layer-wise divergence-aware weight aggregation (arXiv 2307.07393).

    Each tensor of the model becomes the unweighted mean of the clients' tensors, each times its
    cosine with the global one. So a layer that has turned away from the global model counts for
    less.

    Args:
        warmup: The number of rounds of plain averaging at the start.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import LDAWA
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, algorithm=LDAWA(), server=fedssl.FedAvg()
        ... )
    """

    needs_single_updates = True

    def __init__(self, warmup: NonNegative[int] = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.warmup = warmup

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        def discounted(update: Update) -> Update:
            delta = {name: _discount(round.weights[name], d) for name, d in update.delta.items()}
            return Update(update.client, delta, weight=min(update.weight, 1))

        return uploads.mean(discounted if round.progress.done >= self.warmup else None)


def _discount(old: Tensor, change: Tensor) -> Tensor:
    """Returns the change from `old` to cos(new, old) x new, where new is `old + change`.

    Scalars, counters and tensors of zeros have no direction, so their change is returned as it is.
    """
    if old.ndim == 0 or not old.is_floating_point():
        return change
    before = old.double() if old.device.type == "cpu" else old  # Apple's GPUs have no float64
    after = before + change
    # The cosine is so close to 1 that its own rounding would exceed a small update.
    one_minus_cosine = (after / after.norm() - before / before.norm()).square().sum().nan_to_num(
        0
    ) / 2
    return (change - one_minus_cosine * after).to(change.dtype)
