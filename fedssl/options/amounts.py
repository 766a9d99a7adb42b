"""An amount of labels: a count, or a share of those that there are."""

from typing import Annotated

from fedssl.options.limits import Range

Amount = Annotated[int | float | None, Range(above=0)]

_FEWEST = 2


def how_many(amount: float | None, total: float) -> int | None:
    """Up to 1 it is a share. None stays, as no limit."""
    if amount is None:
        return None
    return max(round(amount * total if amount <= 1 else amount), _FEWEST)
