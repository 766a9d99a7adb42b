"""Says in plain sentences what the sites gained by federating, and by adapting the encoder.

The sentences are printed at the end of a run, and open its report. A *gain* is the difference
between two heads on the sites' test images, in percentage points of their score:

- `joining` compares the shared classifier with what each site could fit by itself.
- `adapting` compares it with the same head on the encoder that the run began with.
- `own_gain` compares the head that a site has personalised with the shared one.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedssl.runtime.intervals import FEWEST_TO_VALIDATE, wilson_interval
from fedssl.runtime.text import listed

_MAX_NAMED_SITES = 10


def verdict(last: Mapping[str, Any], sites: Sequence[Mapping[str, str]]) -> Iterator[str]:
    """Yields the sentences that apply to a run.

    Args:
        last: The last value of each metric. After `fedssl refit`, it also has `changes`: sentences
            that compare the new classifier with the earlier one.
        sites: The rows of `sites.csv`.
    """
    yield from last.get("changes", ())
    if last.get("classifier/frozen_loss") is not None:
        yield _describe_basis(last)
    if images := last.get("classifier/fair_images"):
        mean, low, high = (last[f"classifier/fair_accuracy{end}"] for end in ("", "_low", "_high"))
        yield (
            f"A fair estimate of the accuracy is {mean:.0%} (95% interval: {low:.0%} to "
            f"{high:.0%}), from the {images:.0f} labels that were picked at random. The other "
            "suggested images are harder than most, so scores on all labels are too low."
        )
    if last.get("sites/joining") is not None:
        # With a frozen encoder there is nothing to train alone, and both scores are the same.
        trained_alone = last.get("sites/alone") not in (None, last.get("sites/untouched"))
        baseline = "training alone" if trained_alone else "only their own labels"
        yield _describe_gain(last, "joining", baseline)
    if last.get("classifier/is_adapted") is not None:
        yield _describe_adapting(last)
    for gain in ("joining", "adapting"):
        if losers := [_describe_loser(row, gain) for row in sites if float(row.get(gain) or 0) < 0]:
            yield f"{gain.title()} did not pay for {listed(losers, _MAX_NAMED_SITES)}."
        elif count := last.get(f"sites/{gain}_losers"):  # they have kept their rows to themselves
            yield f"{gain.title()} did not pay for {count:.0f} of the sites. Each has its own row."
    if (own_gain := round(100 * (last.get("sites/own_gain") or 0), 1)) > 0:
        yield f"Each site's own head adds {own_gain:.1f} points: use it with predict --site."


def about_best(choice: Mapping[str, Any], last_round: int | None) -> Iterator[str]:
    """Yields which round `--keep_best` chose, and any reason to distrust that choice.

    Args:
        choice: The content of `best/choice.json`, which is empty if there is none.
        last_round: The number of the run's last round.
    """
    if not choice:
        return
    metric, value, images = choice["metric"], choice["value"], choice["val_images"]
    shown = format(value, ".1%" if "accuracy" in metric else ".4g")
    which = "the last round" if choice["round"] == last_round else f"round {choice['round']}"
    yield f"best/ holds {which}, where {metric} was {shown}."
    if metric.endswith("val_accuracy") and 0 < images < FEWEST_TO_VALIDATE:
        low, high = wilson_interval(value, images)
        yield (
            f"The validation set is too small to choose a round by: with {images} labels, that "
            f"could be {low:.0%} to {high:.0%}. It takes {FEWEST_TO_VALIDATE} or more."
        )
    elif metric.endswith("/accuracy"):
        yield "That choice was made on the test set, whose score it flatters."


def _describe_basis(last: Mapping[str, Any]) -> str:
    """Returns a sentence on which features the best head reads, and whether it self-trained."""
    chosen = {name.removeprefix("classifier/"): value for name, value in last.items()}
    features = f"block {chosen['block']:.0f}" if chosen["block"] else "all the features"
    if chosen.get("class_token"):
        features = f"the class token of {features}"
    if chosen["spectral"]:
        views = "turned and mirrored" if chosen["turned_views"] else "upright"
        features = f"the spectral map of {views} views"
    self_training = ", with self-training" if chosen.get("self_trained") else ""
    alignment = " on guesses that each site evens out" if chosen.get("evened") else ""
    return f"What did best on the labels is a head on {features}{self_training}{alignment}."


def _describe_adapting(last: Mapping[str, Any]) -> str:
    if not last["classifier/is_adapted"]:
        return "Adapting was not worth it by the labels, so the classifier has the frozen encoder."
    if last.get("sites/adapting") is not None:
        return _describe_gain(last, "adapting", "the frozen encoder")
    return "Adapting was worth it by the labels, so the classifier has the adapted encoder."


def _describe_gain(last: Mapping[str, Any], gain: str, baseline: str) -> str:
    """Returns a sentence on the sites' mean gain, and on whether its interval excludes 0.

    `gain` is `joining` or `adapting`, and `baseline` is the phrase for what it is measured against.
    """
    mean, low, high = (100 * last[f"sites/{gain}{end}"] for end in ("", "_low", "_high"))
    outcome = "was worth it" if low > 0 else "did harm" if high < 0 else "made no clear difference"
    difference = f"{abs(mean):.1f} points {'less' if mean < 0 else 'more'} than"
    if not round(mean, 1):
        difference = "the same as"
    return (
        f"{gain.title()} {outcome}: the sites score {difference} with {baseline} "
        f"(95% interval of the gain: {low:.1f} to {high:.1f})."
    )


def _describe_loser(row: Mapping[str, str], gain: str) -> str:
    """Returns a site's name with how much it lost, and on how many images."""
    evidence = f" on {images} images" if (images := row.get("test_images")) else ""
    doubt = ", which may be chance" if float(row[f"{gain}_high"]) >= 0 else ""
    return f"{row['site']} ({100 * float(row[gain]):.1f} points{evidence}{doubt})"
