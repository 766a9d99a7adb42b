"""`scores.json`: the classifier's scores for each class or target."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from fedssl.runtime.files import read_json, write_json

FORMAT_VERSION = 1
# With more classes than the first number, a short table has only so many of the worst.
_MOST_SHOWN, _WORST_SHOWN = 20, 10
# The format of each column that is no percentage.
_STYLES = {
    "images": ".0f",
    "groups": ".0f",
    "positives": ".0f",
    "auroc": ".3f",
    "threshold": ".3f",
    "mean_error": ".4g",
}


class Scores(NamedTuple):
    """A head's scores on one set of images, which a task's `scores` returns.

    A score that does not apply is NaN.

    Attributes:
        names: The C classes or targets.
        columns: For each kind of score, such as "recall" or "auroc", its C values.
        overall: The scores over all classes or targets, each of which becomes a metric.
        confusion: For classes, C x C counts with a row for each label and a column for each guess.
        of: What was scored, in words.

    Example:
        >>> import fedssl
        >>> scores = fedssl.Scores(["age"], {"mean_error": [3.5]}, {"mean_error": 3.5})
        >>> scores.table()
        [['target', 'mean error'], ['age', '3.5']]
    """

    names: list[str]
    columns: dict[str, list[float]]
    overall: dict[str, float]
    confusion: list[list[int]] | None = None
    of: str = "the test images"

    def table(self, is_whole: bool = False) -> list[list[str]]:
        """Returns the cells to show, with a header.

        With over 20 classes, those of lowest recall come first, and there is no confusion matrix.

        Args:
            is_whole: Whether all of those get a row, and not only the worst 10.
        """
        columns = {k: v for k, v in self.columns.items() if any(map(math.isfinite, v))}
        rows, confusion = list(range(len(self.names))), self.confusion or []
        if len(rows) > _MOST_SHOWN and confusion:
            recalls = [r if math.isfinite(r) else math.inf for r in self.columns["recall"]]
            rows.sort(key=recalls.__getitem__)
            rows, confusion = rows if is_whole else rows[:_WORST_SHOWN], []
        has_classes = self.confusion or columns.keys() & {"pixels", "called_defect"}
        subject = "class" if has_classes else "target"
        guesses = (f"as {k}" for k in range(len(confusion)))
        table = [[subject, *(k.replace("_", " ") for k in columns), *guesses]]
        for row in rows:
            figures = (
                _format_figure(values[row], _STYLES.get(k, ".1%")) for k, values in columns.items()
            )
            name = f"{row} {self.names[row]}" if confusion else self.names[row]
            table.append([name, *figures, *map(str, confusion[row] if confusion else ())])
        return table

    def write(self, path: Path) -> None:
        # JSON has no spelling for NaN.
        plain = json.loads(json.dumps(self._asdict()), parse_constant=lambda _: None)
        write_json(path, plain, FORMAT_VERSION)

    @classmethod
    def read(cls, path: Path) -> "Scores | None":
        """Returns the stored scores, or None if there is no file."""
        if not path.exists():
            return None
        scores = read_json(path, FORMAT_VERSION, cls, "delete it")
        columns = {
            name: [math.nan if figure is None else figure for figure in figures]
            for name, figures in scores.columns.items()
        }
        return scores._replace(columns=columns)


def _format_figure(value: float, style: str) -> str:
    return format(value, style) if math.isfinite(value) else "-"
