"""The labels that all the others speak against."""

from pathlib import Path

from fedssl.heads.left_out_predictions import left_out_predictions
from fedssl.heads.site import HeadSite
from fedssl.heads.sums import Sums
from fedssl.runtime.tables import write_table

_MOST = 200


def write_doubts(sites: list[HeadSite], terms: Sums, held_out: Sums, path: Path) -> int | None:
    """Lists the labels that the head would not guess without their group, least likely first.

    Returns how many it listed, or None if the head is not one for classes.
    """
    if not (left_out := left_out_predictions(sites, terms, held_out)):
        return None
    images, labels, logits = left_out
    own, guesses = logits.softmax(dim=1).gather(1, labels[:, None])[:, 0], logits.argmax(dim=1)
    found = (each[guesses != labels].tolist() for each in (own, images, labels, guesses))
    names, classes = sites[0].images.names, sites[0].task.outputs.classes
    doubted = [
        (chance, names[image], classes[label], classes[guess])
        for chance, image, label, guess in zip(*found, strict=True)
    ]
    lines = [[*cells, f"{chance:.4f}"] for chance, *cells in sorted(doubted)[:_MOST]]
    write_table(path, [["file", "label", "guess", "chance_of_label"], *lines])
    return len(lines)
