"""The labels that all the others speak against."""

from collections.abc import Sequence
from pathlib import Path

from fedssl.classifier.ridge import Sums
from fedssl.classifier.site_half import SiteHalf, Use
from fedssl.classifier.sums import Answerer
from fedssl.runtime.tables import write_table

_MOST = 200


def write_doubts(
    half: SiteHalf, members: Sequence[int], use: Use, held_out: Sums, path: Path
) -> int:
    """Those whose class the head would not guess without them, least likely first."""
    site, data = half.answerer(members, use), half.run.data
    if not isinstance(site, Answerer) or not held_out:
        return 0
    rows = half.rows([*members, -1], use)
    names = [getattr(data, split).names[row] for split in rows for row in rows[split].tolist()]
    chances, labels = site.held_out(held_out).softmax(dim=1), site.splits["train"][1]
    own, guesses = chances.gather(1, labels[:, None])[:, 0], chances.argmax(dim=1)
    doubted = [row for row in own.argsort().tolist() if guesses[row] != labels[row]][:_MOST]
    lines = [
        [names[k], data.classes[labels[k]], data.classes[guesses[k]], f"{own[k]:.4f}"]
        for k in doubted
    ]
    write_table(path, [["file", "label", "guess", "chance_of_label"], *lines])
    return len(doubted)
