"""A fair score from the labels that `suggest` picked at random. The others are the hard ones."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fedssl.data.sources.label_tables import Finder
from fedssl.data.sources.sheets import file_named_in, read_sheet
from fedssl.errors import UsageError
from fedssl.heads.left_out_predictions import LeftOutPredictions
from fedssl.heads.site_images import SiteImages
from fedssl.heads.tallies import effective_sample_size, group_sizes
from fedssl.reporting.contact_sheet import AT_RANDOM, PICKED
from fedssl.runtime.intervals import wilson_interval


def fair_metrics(
    left_out: LeftOutPredictions,
    lean: Tensor,
    holding: SiteImages,
    tables: str | list[str],
    encoding: str | None,
) -> dict[str, float]:
    """Returns the left-out accuracy on the tables' random picks, if there are any."""
    tables = [tables] if isinstance(tables, str) else tables
    is_random = torch.isin(left_out.indices, _random_picks(holding.names, tables, encoding))
    if not is_random.any():
        return {}
    accuracy = float(
        (left_out.predicted_classes(lean) == left_out.labels)[is_random].double().mean()
    )
    size = effective_sample_size(group_sizes(holding.groups[left_out.indices[is_random]]))
    low, high = wilson_interval(accuracy, size)
    ends = {"fair_accuracy": accuracy, "fair_accuracy_low": low, "fair_accuracy_high": high}
    return ends | {"fair_images": int(is_random.sum())}


def _random_picks(names: Sequence[str], tables: Sequence[str], encoding: str | None) -> Tensor:
    finder, places = Finder(names), []
    for path in (Path(table).expanduser() for table in tables):
        for row in read_sheet(path, encoding, [])[1]:
            if (row.get(PICKED) or "").lower() == AT_RANDOM:
                try:
                    places += finder.rows(file_named_in(row), path.parent, row.place)
                except UsageError:  # a limit on the images has left this one out
                    continue
    return torch.tensor(places, dtype=torch.int64)
