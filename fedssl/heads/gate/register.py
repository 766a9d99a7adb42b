"""Compares a site's images of today with one of its ledgers, and records what is admitted.

An image has an *index* at the site and, once it is admitted, an *entry*: its row in the ledger. A
*cell* is one image's value in one column of labels. A *group* is the images of one patient, slide
or scene.

An *intake* is a batch of images that joined the sums together, and is *whole* while all of them are
present. One that spans sites has a *slot*, its position in the vectors that the sites add up.
*Jitter* is secret noise on the targets. `fedssl.heads.gate` gives the reasons for these, and
`rules.py` defines the three kinds of change: `NEW`, `FILLED` and `CORRECTED`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.heads.gate.ledger import OWN_SLOT, Intake, Ledger
from fedssl.heads.gate.rules import (
    CORRECTED,
    FILLED,
    JITTER_GROUPS,
    LOG_DEVIATION_EDGES,
    MIN_GROUPS,
    SLOTS,
    jitter_scales,
)
from fedssl.heads.leaving_out import shares_within_group
from fedssl.heads.queries import BadQuery
from fedssl.heads.sums import Sums
from fedssl.heads.tallies import bin_indices

# A server could talk the jitter down by overstating an intake's groups, or by understating a
# number's size. A site trusts it only to within this factor of what its own data suggests.
_TRUSTED_FACTOR = 4


class ChangedCells(NamedTuple):
    """A table of labels, in which the cells with one kind of change are marked.

    Attributes:
        values: The images x columns values of today.
        is_changed: Which of those cells have this kind of change.
        groups: The group of each image.
    """

    values: Tensor
    is_changed: Tensor
    groups: Tensor

    @property
    def is_emptied(self) -> Tensor:
        """Which cells have changed by losing their value."""
        return self.is_changed & self.values.isnan()

    def rows(self, rows: Tensor | slice) -> "ChangedCells":
        return ChangedCells(self.values[rows], self.is_changed[rows], self.groups[rows])

    def only(self, is_counted: Tensor) -> "ChangedCells":
        """Returns the same table, with only these of its cells marked as changed."""
        return self._replace(is_changed=self.is_changed & is_counted)

    def group_counts(self) -> Tensor:
        """Returns, for each column, how many groups have a changed cell."""
        return shares_within_group(self.is_changed.double(), self.groups).sum(0).round()

    def totals(self) -> Tensor:
        """Returns 2 x columns: the number of changed cells, and the sum of their values."""
        values = self.values.where(self.is_changed, 0).nan_to_num()
        return torch.stack([self.is_changed.double().sum(0), values.sum(0)])

    def deviations(self, means: Tensor) -> Tensor:
        """Returns columns x bins: histograms of how far the changed values lie from the means."""
        bins = bin_indices((self.values - means).abs().nan_to_num().log2(), LOG_DEVIATION_EDGES)
        zeros = self.values.new_zeros(len(means), len(LOG_DEVIATION_EDGES) - 1)
        return zeros.scatter_add(1, bins.T, self.is_changed.double().T)


class ColumnDecision(NamedTuple):
    """Which columns of one kind of change may join the sums, and how to jitter them.

    Attributes:
        joins: Whether each column's changes touch enough groups.
        means: Each column's mean, which then stands for its empty cells.
        scales: The size of each column's jitter, if it holds numbers.
    """

    joins: Tensor
    means: Tensor
    scales: Tensor

    @classmethod
    def of(cls, cells: ChangedCells) -> "ColumnDecision":
        """Returns what a site decides from its own cells alone, without the server."""
        counts, totals = cells.totals()
        means = totals / counts.clamp(min=1)
        joins = cells.group_counts() >= MIN_GROUPS
        return cls(joins, means, jitter_scales(cells.deviations(means)))


@dataclass
class Register:
    """Matches a site's images with the entries of one ledger, by the hashes of their pixels.

    Several methods take `whole_slots`: the server's word on whether each slot's intake is complete
    at all sites. Without it, only the intakes of this site alone count as whole.

    Attributes:
        ledger: The record of what has been admitted.
        indices: The indices of all the site's images, in ascending order.
        keys: The hash of each of those images. No two are the same.
        groups: The group of the image at any index.
        columns: The names of this run's columns of labels.
        is_number: Whether each column is a regression target. Other columns' jitter has scale 1.
        min_sites: The smallest number of sites whose sum the server can see.
        barred: The indices of images that count as missing, although the site has them.
    """

    ledger: Ledger
    indices: Tensor
    keys: Tensor
    groups: Tensor
    columns: Sequence[str]
    is_number: Tensor
    min_sites: int
    barred: Tensor

    def __post_init__(self) -> None:
        self._match()

    # Reading.

    def entries(self, indices: Tensor) -> Tensor:
        """Returns the ledger's row for each of these images, or -1 if it has none."""
        return self._entry_of_image[self._positions(indices)]

    def admitted(self, whole_slots: Tensor | None, min_images: int = 0) -> Tensor:
        """Returns the indices of the images in whole intakes that have at least `min_images`."""
        is_usable = self._is_usable(whole_slots, min_images)
        return self._index_of_entry[is_usable[self.ledger.intake_of]]

    def is_in_whole_intake(self, whole_slots: Tensor | None) -> Tensor:
        """Returns, for each entry, whether its intake is whole."""
        return self._is_whole(whole_slots)[self.ledger.intake_of]

    def count_left_out(self, whole_slots: Tensor | None, min_images: int = 0) -> int:
        """Returns how many present images have this run's labels, but are not `admitted`."""
        is_left_out = self._is_relevant() & ~self._is_usable(whole_slots, min_images)
        return int(self._present_images()[is_left_out].sum())

    def changes(self, new: Tensor, current_cells: Tensor) -> list[ChangedCells]:
        """Returns the `NEW`, the `FILLED` and the `CORRECTED` cells.

        The first table has a row for each new image, and the other two a row for each entry.

        Args:
            new: The indices of the images to add, none of which is in the ledger.
            current_cells: Today's cells, with a row for each of `self.indices`.
        """
        new_cells = current_cells[self._positions(new)]
        admitted = self.ledger.cells_in(self.columns)
        is_present, indices = self._index_of_entry >= 0, self._index_of_entry.clamp(min=0)
        current = admitted.clone()  # an image that is missing counts as unchanged
        current[is_present] = current_cells[self._positions(indices[is_present])]
        differs = (current != admitted) & ~(current.isnan() & admitted.isnan())
        has_column = self._has_columns()[self.ledger.intake_of]
        return [
            ChangedCells(new_cells, ~new_cells.isnan(), self.groups[new]),
            ChangedCells(current, differs & ~has_column, self.groups[indices]),
            ChangedCells(current, differs & has_column, self.groups[indices]),
        ]

    def count_by_slot(self, changes: Sequence[ChangedCells]) -> Sums:
        """Returns three vectors with a value for each slot, for the server to add up.

        `share` is the share of the slot's intake that is present at this site. `released` is 1 if
        the site has sent a sum over it. `changed` counts its images with a filled or corrected
        cell.
        """
        intakes, present = self.ledger.intakes, self._present_images()
        is_changed = changes[FILLED].is_changed.any(1) | changes[CORRECTED].is_changed.any(1)
        by_intake = {
            "share": present / present.new_tensor([intake.images for intake in intakes]),
            "released": present.new_tensor([intake.is_released for intake in intakes]),
            "changed": self.ledger.intake_of[is_changed].bincount(minlength=len(intakes)).double(),
        }
        slots = torch.tensor([intake.slot for intake in intakes], dtype=torch.int64)
        has_slot = slots != OWN_SLOT
        return {
            name: present.new_zeros(SLOTS).index_add(0, slots[has_slot], values[has_slot])
            for name, values in by_intake.items()
        }

    def count_emptied(self, corrections: ChangedCells) -> Tensor:
        """Returns, for each slot, how many groups have lost a label since they joined.

        The server stops using an intake in which ten groups have lost one. It cannot see an intake
        of this site alone, so this method adds such an intake's emptied images to `barred`.
        """
        has_lost = corrections.is_emptied.any(dim=1)
        counts = torch.zeros(SLOTS, dtype=torch.float64)
        for index, intake in enumerate(self.ledger.intakes):
            rows = has_lost & (self.ledger.intake_of == index)
            groups = len(self.ledger.group_keys[rows].unique())
            if intake.slot != OWN_SLOT:
                counts[intake.slot] = groups
            elif groups >= MIN_GROUPS:
                self.barred = torch.cat([self.barred, self._index_of_entry[rows]])
        self._match()
        return counts

    # Writing.

    def mark_released(self, whole_slots: Tensor | None) -> None:
        """Records that a sum over the usable intakes is about to leave the site."""
        pairs = zip(self.ledger.intakes, self._is_usable(whole_slots), strict=True)
        unreleased = [intake for intake, is_usable in pairs if is_usable and not intake.is_released]
        for intake in unreleased:
            intake.is_released = True
        if unreleased:
            self.ledger.write()

    def dissolve(self, slots: Tensor) -> None:
        """Removes each intake whose slot is nonzero in `slots`, unless a sum over it was sent."""
        is_forgotten = [
            intake.slot != OWN_SLOT and bool(slots[intake.slot]) and not intake.is_released
            for intake in self.ledger.intakes
        ]
        if any(is_forgotten):
            self.ledger.forget(is_forgotten)
            self._store()

    def add_intake(
        self,
        new: Tensor,
        cells: ChangedCells,
        decision: ColumnDecision,
        slot: int,
        total_images: int,
        total_groups: int,
    ) -> None:
        """Admits this site's part of a new intake.

        Args:
            new: The indices of the site's images in it.
            cells: Their labels.
            decision: Which columns of those join.
            slot: The intake's slot, or `OWN_SLOT`.
            total_images: The number of its images at all sites together.
            total_groups: The number of its groups at all sites together.
        """
        groups, group_of_row = cells.groups.unique(return_inverse=True)
        too_few_groups = total_groups < max(MIN_GROUPS, len(groups))
        if too_few_groups or total_images < max(total_groups, len(new)):
            raise BadQuery(f"an intake needs {MIN_GROUPS} groups, and this site's among them")
        if slot != OWN_SLOT and any(intake.slot == slot for intake in self.ledger.intakes):
            raise BadQuery("that slot is taken by another intake")
        trusted_groups = min(total_groups, _TRUSTED_FACTOR * self.min_sites * len(groups))
        intake = Intake(slot, total_images, variance=JITTER_GROUPS / trusted_groups)
        self._add_draws(intake, cells, decision)

        # A group is known by the smallest hash among its images.
        keys = self.keys[self._positions(new)]
        group_keys = keys.new_zeros(len(groups)).scatter_reduce(
            0, group_of_row, keys, "amin", include_self=False
        )
        self.ledger.add(intake, keys, group_keys[group_of_row])
        values = self.ledger.cells_in(self.columns)
        is_set = torch.zeros_like(values, dtype=torch.bool)
        values[-len(new) :] = cells.values
        is_set[-len(new) :] = cells.is_changed & decision.joins
        self.ledger.set_cells(self.columns, values, is_set)
        self._store()

    def correct(
        self,
        changes: Sequence[ChangedCells],
        decisions: Sequence[ColumnDecision],
        changed_slots: Tensor,
    ) -> None:
        """Admits the filled and corrected cells of the columns that join.

        Every image of an intake with such a cell gets another draw of jitter, at every site. The
        changed images would otherwise stand out within their intake.

        Args:
            changes: The three tables that `self.changes` returns.
            decisions: Which columns join, for each kind of change.
            changed_slots: Whether any site has a changed cell in each slot's intake.
        """
        if not (decisions[FILLED].joins.any() or decisions[CORRECTED].joins.any()):
            return
        is_set = changes[FILLED].is_changed & decisions[FILLED].joins
        is_set |= changes[CORRECTED].is_changed & decisions[CORRECTED].joins
        has_columns = self._has_columns()
        for index, intake in enumerate(self.ledger.intakes):
            rows = self.ledger.intake_of == index
            if is_set[rows].any() or (intake.slot != OWN_SLOT and changed_slots[intake.slot]):
                for kind, applies in {
                    FILLED: ~has_columns[index],
                    CORRECTED: has_columns[index],
                }.items():
                    decision = decisions[kind]._replace(joins=decisions[kind].joins & applies)
                    self._add_draws(intake, changes[kind].rows(rows), decision)
        self.ledger.set_cells(self.columns, changes[FILLED].values, is_set)
        self._store()

    def _add_draws(self, intake: Intake, cells: ChangedCells, decision: ColumnDecision) -> None:
        """Appends a scale to `intake.scales` for each column that joins, which adds more jitter.

        A column that is new to the intake also gets its value in `intake.fills`.
        """
        for column in decision.joins.nonzero()[:, 0].tolist():
            name, scale = self.columns[column], 1.0
            fill = intake.fills.setdefault(name, float(decision.means[column]))
            draws = intake.scales.setdefault(name, [])
            if self.is_number[column]:
                deviations = cells.values[cells.is_changed[:, column], column] - fill
                local_scale = math.sqrt(deviations.square().nanmean().nan_to_num())
                stated_scale = draws[0] if draws else float(decision.scales[column])
                scale = max(stated_scale, local_scale / _TRUSTED_FACTOR)
            draws.append(scale)

    def _store(self) -> None:
        self.ledger.write()
        self._match()

    # Matching images with entries, and facts about each intake.

    def _match(self) -> None:
        """Finds each image's entry and each entry's image index, or -1 if there is none."""
        entry_of_key = {key: entry for entry, key in enumerate(self.ledger.keys.tolist())}
        entries = [entry_of_key.get(key, -1) for key in self.keys.tolist()]
        self._entry_of_image = torch.tensor(entries, dtype=torch.int64)
        has_entry = self._entry_of_image >= 0
        self._index_of_entry = torch.full_like(self.ledger.keys, -1)
        self._index_of_entry[self._entry_of_image[has_entry]] = self.indices[has_entry]
        self._index_of_entry[torch.isin(self._index_of_entry, self.barred)] = -1

    def _positions(self, indices: Tensor) -> Tensor:
        """Returns where each of these stands in `self.indices`."""
        return torch.searchsorted(self.indices, indices)

    def _is_usable(self, whole_slots: Tensor | None, min_images: int = 0) -> Tensor:
        """Returns whether each intake is whole, has `min_images`, and has a column of this run."""
        sizes = torch.tensor([intake.images for intake in self.ledger.intakes])
        return self._is_whole(whole_slots) & (sizes >= min_images) & self._is_relevant()

    def _is_whole(self, whole_slots: Tensor | None) -> Tensor:
        """Returns whether each intake has all its images, here and (by `whole_slots`) elsewhere."""
        admitted_here = self.ledger.intake_of.bincount(minlength=len(self.ledger.intakes))
        is_whole_elsewhere = [
            intake.slot == OWN_SLOT or (whole_slots is not None and bool(whole_slots[intake.slot]))
            for intake in self.ledger.intakes
        ]
        is_whole_here = self._present_images() == admitted_here
        return torch.tensor(is_whole_elsewhere, dtype=torch.bool) & is_whole_here

    def _is_relevant(self) -> Tensor:
        """Returns whether each intake has any of this run's columns. Unlabelled ones need none."""
        return self._has_columns().any(dim=1) | (not self.columns)

    def _has_columns(self) -> Tensor:
        """Returns intakes x columns: whether each intake has been admitted with each column."""
        has = [[name in intake.scales for name in self.columns] for intake in self.ledger.intakes]
        return torch.tensor(has, dtype=torch.bool).view(len(has), len(self.columns))

    def _present_images(self) -> Tensor:
        """Returns how many images of each intake the site still has."""
        intake_of_present = self.ledger.intake_of[self._index_of_entry >= 0]
        return intake_of_present.bincount(minlength=len(self.ledger.intakes)).double()
