"""Was it worth it? In plain words, from a run's last metrics and its table of sites."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedssl.runtime.text import listed


def verdict(last: Mapping[str, Any], sites: Sequence[Mapping[str, str]]) -> Iterator[str]:
    if last.get("sites/joining") is not None:
        without = "training alone" if "sites/alone" in last else "only their own labels"
        yield _about("Joining", "joining", f"with {without}", last)
    if last.get("classifier/is_adapted") == 0:
        yield "Adapting was not worth it by the labels, so the classifier has the frozen encoder."
    elif last.get("classifier/is_adapted") and last.get("sites/adapting") is not None:
        yield _about("Adapting", "adapting", "with the frozen encoder", last)
    elif last.get("classifier/is_adapted"):
        yield "Adapting was worth it by the labels, so the classifier has the adapted encoder."
    for gain in ("joining", "adapting"):
        if losers := [row for row in sites if float(row.get(gain) or 0) < 0]:
            yield f"{gain.title()} did not pay for {listed([_loss(r, gain) for r in losers], 10)}."
        elif count := last.get(f"sites/{gain}_losers"):
            yield f"{gain.title()} did not pay for {count:.0f} of the sites. Each has its own row."
    if (added := last.get("sites/own_gain") or 0) > 0:
        yield f"Each site's own head adds {100 * added:.1f} points: use it with predict --site."


def _about(what: str, gain: str, against: str, last: Mapping[str, Any]) -> str:
    mean, low, high = (100 * last[f"sites/{gain}{end}"] for end in ("", "_low", "_high"))
    finding = "was worth it" if low > 0 else "did harm" if high < 0 else "made no clear difference"
    side = "less" if mean < 0 else "more"
    return (
        f"{what} {finding}: the sites score {abs(mean):.1f} points {side} "
        f"than {against} (95% interval of the gain: {low:.1f} to {high:.1f})."
    )


def _loss(row: Mapping[str, str], gain: str) -> str:
    doubt = ", which may be chance" * (float(row[f"{gain}_high"]) >= 0)
    return f"{row['site']} ({100 * float(row[gain]):.1f} points{doubt})"
