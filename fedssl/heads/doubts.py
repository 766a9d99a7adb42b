"""Writes `doubts.csv`: the labels that may be wrong, because the other labels contradict them."""

from pathlib import Path

from fedssl.heads.left_out_predictions import left_out_predictions
from fedssl.heads.site import HeadSite
from fedssl.heads.sums import Sums
from fedssl.runtime.tables import write_table

_MAX_ROWS = 200


def write_doubts(sites: list[HeadSite], terms: Sums, left_out_args: Sums, path: Path) -> int | None:
    """Writes the labels that the head contradicts to a CSV file, the least probable first.

    Each label is predicted by the head that was fitted without the label's group, such as its
    patient. At most `_MAX_ROWS` labels are listed.

    Args:
        sites: The sites whose labels are checked.
        terms: The tensors that tell a site which of its images the fit used. They are
            `Census.terms`, without `terms/` in their keys.
        left_out_args: The head's `Fitted.left_out_args`, from which a site computes the logits.
        path: The CSV file to write.

    Returns:
        The number of labels listed. It is None, and nothing is written, unless the head is one for
            classes and had groups to leave out.
    """
    left_out = left_out_predictions(sites, terms, left_out_args)
    if not left_out:
        return None
    names, classes = sites[0].images.names, sites[0].task.outputs.classes
    indices, labels, logits = left_out
    label_probabilities = logits.softmax(dim=1).gather(1, labels[:, None])[:, 0]
    predictions = logits.argmax(dim=1)
    is_wrong = predictions != labels
    columns = (c[is_wrong].tolist() for c in (label_probabilities, indices, labels, predictions))
    doubts = sorted(
        (probability, names[index], classes[label], classes[prediction])
        for probability, index, label, prediction in zip(*columns, strict=True)
    )
    rows = [[*cells, f"{probability:.4f}"] for probability, *cells in doubts[:_MAX_ROWS]]
    write_table(path, [["file", "label", "guess", "chance_of_label"], *rows])
    return len(rows)
