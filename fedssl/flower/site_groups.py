"""Keeps a run from splitting the groups, such as patients, that a site's own data shows.

The site's gate, which decides what may be in a sum for a head, lets features in only for enough
groups together. If a run made each image its own group, ten images of one patient would pass for
ten patients.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedssl.data.holding_out import joined
from fedssl.data.sources import Hints, Source
from fedssl.data.sources.grouping import with_groups
from fedssl.data.sources.label_tables import with_tables
from fedssl.data.sources.targets import columns_in, with_targets
from fedssl.flower.policy import Policy
from fedssl.run.config import Config
from fedssl.storage.migrations.splits import ReadingRules


def against_split_groups(policy: Policy, config: Config, source: Source) -> Iterator[str]:
    """Yields an objection if the run's flags would part images that the site finds in one group.

    `--data.group` replaces the search for groups, and `--data.targets` hides columns from it.
    """
    group, columns = config["data.group"], columns_in(config["data.targets"])
    if policy.group or not (group or columns):
        return
    # Complaints are waived here. Those that apply to the run come when it reads the images.
    lenient = ReadingRules(is_strict=False)
    hints = Hints(encoding=policy.encoding, group=group, has_targets=True, rules=lenient)
    tables = [Path(path).expanduser() for path in policy.tables]
    wanted = [name for name, _ in columns]
    if hints.group_column:
        wanted.append(hints.group_column)
    without_targets, _ = with_tables(source, tables, wanted, hints)
    labelled = with_targets(source, tables, columns, config["data.classes"], hints)
    groups_of_run, without_flag = _groups(labelled, hints), replace(hints, group=None)
    if any(
        _is_split(_groups(own, without_flag), groups_of_run) for own in (without_targets, labelled)
    ):
        yield (
            f"the run's --data.{'group' if group else 'targets'} would split groups that the "
            "site's data shows: change that flag, or name the site's groups as group in site.toml"
        )


def _groups(source: Source, hints: Hints) -> np.ndarray:
    """Returns the number of each image's group, in the order of the source's splits."""
    whole = joined(list(with_groups(source, hints).splits.values()))
    return np.arange(len(whole)) if whole.groups is None else whole.groups


def _is_split(groups: np.ndarray, by: np.ndarray) -> bool:
    """Returns whether two images of one of the `groups` are in different groups of `by`."""
    return np.unique(np.stack([groups, by]), axis=1).shape[1] > len(np.unique(groups))
