"""The base of methods whose loss depends on a batch's means and covariances, its moments.

Those can be averaged over the cohort, the clients of one round, as if their batches were one.
"""

from typing import Any, Literal

from fedssl.methods.base import Method

Statistics = Literal["client", "cohort"]


class MomentMethod(Method):
    """A method that can take its moments over all of a round's batches (arXiv 2210.00092).

    Args:
        statistics: Whose images the loss takes its moments over. With cohort the projector has
            GroupNorm by default, as BatchNorm would still see only one client's images.
    """

    default_head_norm = "batch"

    def __init__(self, *, statistics: Statistics = "client", **kwargs: Any) -> None:
        if statistics == "cohort" and kwargs.get("head_norm") is None:
            kwargs["head_norm"] = "group"
        super().__init__(**kwargs)
        self.statistics = statistics
