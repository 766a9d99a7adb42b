"""Methods whose loss is made of a batch's moments, which the cohort can therefore pool."""

from typing import Any, Literal

from fedssl.methods.base import Method

Statistics = Literal["client", "cohort"]


class MomentMethod(Method):
    """A method that can take its moments over all of a round's batches (arXiv 2210.00092).

    Args:
        statistics: Whose images the loss takes its moments over. With cohort the projector has
            GroupNorm by default, as BatchNorm would still see one client's alone.
    """

    default_head_norm = "batch"

    def __init__(self, *, statistics: Statistics = "client", **kwargs: Any) -> None:
        if statistics == "cohort" and kwargs.get("head_norm") is None:
            kwargs["head_norm"] = "group"
        super().__init__(**kwargs)
        self.statistics = statistics
