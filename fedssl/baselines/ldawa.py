"""L-DAWA (arXiv 2307.07393), as in the authors' code."""

from typing import Any

from torch import Tensor

from fedssl.federation import Average, Round, Update, Uploads, Weights
from fedssl.options.limits import NonNegative


class LDAWA(Average):
    """Each tensor becomes the mean of the clients', each times its cosine with the global one.

    Args:
        warmup: Rounds of plain averaging before that.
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
    """The change from `old` to cos(new, old) x new. Scalars and zeros have no direction."""
    if old.ndim == 0 or not old.is_floating_point():
        return change
    before = old.double() if old.device.type == "cpu" else old  # Apple's GPUs have no float64
    after = before + change
    # The cosine is so close to 1 that its own rounding would exceed a small update.
    shortfall = (after / after.norm() - before / before.norm()).square().sum().nan_to_num(0) / 2
    return (change - shortfall * after).to(change.dtype)
