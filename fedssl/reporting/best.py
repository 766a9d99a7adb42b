"""What to say of the round that `--keep_best` chose."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedssl.runtime.intervals import FEWEST_TO_VALIDATE, wilson_interval


def about_best(choice: Mapping[str, Any], last: int | None) -> Iterator[str]:
    if not choice:
        return
    metric, value, images = choice["metric"], choice["value"], choice["val_images"]
    shown = format(value, ".1%" if "accuracy" in metric else ".4g")
    which = "the last round" if choice["round"] == last else f"round {choice['round']}"
    yield f"best/ holds {which}, where {metric} was {shown}."
    if metric.endswith("val_accuracy") and 0 < images < FEWEST_TO_VALIDATE:
        low, high = wilson_interval(value, images)
        yield (
            f"The validation set is too small to choose a round by: with {images} labels, that "
            f"could be {low:.0%} to {high:.0%}. It takes {FEWEST_TO_VALIDATE} or more."
        )
    elif metric.endswith("/accuracy"):
        yield "That choice was made on the test set, whose score it flatters."
