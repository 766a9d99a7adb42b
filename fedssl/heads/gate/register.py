"""Holds a site's images of today against its ledger, and takes in what may join."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.heads.gate.ledger import OWN, Intake, Ledger
from fedssl.heads.gate.rules import (
    CORRECTED,
    DEVIATIONS,
    FILLED,
    JITTER_GROUPS,
    MIN_GROUPS,
    SLOTS,
    jitter_scales,
)
from fedssl.heads.leaving_out import shares_of_group
from fedssl.heads.queries import BadQuery
from fedssl.heads.sums import Sums
from fedssl.heads.tallies import binned

# Whatever the server says of the others, a site adds at least 1 / (this x the fewest sites in a
# sum) of an intake's jitter, and takes a number's size to be at least 1 / this of its own values'.
_DISTRUST = 4


class Cells(NamedTuple):
    """The cells of one kind of change.

    Attributes:
        values: Images x columns, as they are now.
        is_changed: Which of them are of this kind.
        groups: That of each image.
    """

    values: Tensor
    is_changed: Tensor
    groups: Tensor

    @property
    def emptied(self) -> Tensor:
        return self.is_changed & self.values.isnan()

    def group_counts(self) -> Tensor:
        return shares_of_group(self.is_changed.double(), self.groups).sum(0).round()

    def totals(self) -> Tensor:
        """Returns each column's count and sum."""
        values = self.values.where(self.is_changed, 0).nan_to_num()
        return torch.stack([self.is_changed.double().sum(0), values.sum(0)])

    def deviations(self, means: Tensor) -> Tensor:
        """Returns each column's histogram of how far its values lie from the mean."""
        bins = binned((self.values - means).abs().nan_to_num().log2(), DEVIATIONS)
        blank = self.values.new_zeros(len(means), len(DEVIATIONS) - 1)
        return blank.scatter_add(1, bins.T, self.is_changed.double().T)


class Columns(NamedTuple):
    """For one kind of change: which columns join, and each one's mean and size."""

    joins: Tensor
    means: Tensor
    scales: Tensor

    @classmethod
    def of(cls, cells: Cells) -> "Columns":
        """Returns what a site finds by itself, where its own groups are enough."""
        counts, totals = cells.totals()
        means = totals / counts.clamp(min=1)
        joins = cells.group_counts() >= MIN_GROUPS
        return cls(joins, means, jitter_scales(cells.deviations(means)))


@dataclass
class Register:
    """One ledger, for the images to fit on, those to guess at, or those of a held-out split.

    Attributes:
        places: Those of all the site's images, in ascending order.
        keys: The hash of each of those, of which no two are the same.
        groups: The group of the image at any place.
        columns: The names of the labels' columns.
        is_number: Whether each column holds numbers. Any other value has size 1.
        company: The fewest sites whose sum the server can see.
        barred: The places of images that count as gone, although the site has them.
    """

    ledger: Ledger
    places: Tensor
    keys: Tensor
    groups: Tensor
    columns: Sequence[str]
    is_number: Tensor
    company: int
    barred: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))

    def __post_init__(self) -> None:
        self._match()

    def entries(self, places: Tensor) -> Tensor:
        """Returns the ledger's row for the image at each place, or -1."""
        return self._entry_at[torch.searchsorted(self.places, places)]

    def admitted(self, whole_slots: Tensor | None, fewest_images: int = 0) -> Tensor:
        """Returns the places of the images whose intakes are whole, and so may be in a sum."""
        return self._place_of[self._is_usable(whole_slots, fewest_images)[self.ledger.intake_of]]

    def in_whole_intakes(self, whole_slots: Tensor | None) -> Tensor:
        """Returns, for each row of the ledger, whether its intake is whole."""
        return self._is_whole(whole_slots)[self.ledger.intake_of]

    def count_emptied(self, corrections: Cells) -> Tensor:
        """Returns, for each slot, how many groups have lost a label since they joined.

        An intake of this site alone is barred here if ten have, as no server counts it.
        """
        has_lost, counts = corrections.emptied.any(dim=1), torch.zeros(SLOTS, dtype=torch.float64)
        for place, intake in enumerate(self.ledger.intakes):
            rows = has_lost & (self.ledger.intake_of == place)
            groups = len(self.ledger.group_keys[rows].unique())
            if intake.slot != OWN:
                counts[intake.slot] = groups
            elif groups >= MIN_GROUPS:
                self.barred = torch.cat([self.barred, self._place_of[rows]])
        self._match()
        return counts

    def release(self, whole_slots: Tensor | None) -> None:
        """Notes, before a sum leaves, that these intakes can no longer be taken back."""
        each = zip(self.ledger.intakes, self._is_usable(whole_slots), strict=True)
        if new := [intake for intake, is_usable in each if is_usable and not intake.is_released]:
            for intake in new:
                intake.is_released = True
            self.ledger.write()

    def dissolve(self, slots: Tensor) -> None:
        """Forgets the intakes in these slots, unless a sum over them has left the site."""
        intakes = self.ledger.intakes
        is_gone = [i.slot != OWN and bool(slots[i.slot]) and not i.is_released for i in intakes]
        if any(is_gone):
            self.ledger.forget(is_gone)
            self._store()

    def changes(self, new: Tensor, cells_at: Tensor) -> list[Cells]:
        """Returns the cells of each kind of change.

        Args:
            new: The places of the images that are not in the ledger.
            cells_at: The cells of today for each of `places`.
        """
        fresh = cells_at[torch.searchsorted(self.places, new)]
        before, is_here = self.ledger.cells_in(self.columns), self._place_of >= 0
        places = self._place_of.clamp(min=0)
        now = before.clone()
        now[is_here] = cells_at[torch.searchsorted(self.places, places[is_here])]
        differs = (now != before) & ~(now.isnan() & before.isnan())
        has_column = self._has_columns()[self.ledger.intake_of]
        return [
            Cells(fresh, ~fresh.isnan(), self.groups[new]),
            Cells(now, differs & ~has_column, self.groups[places]),
            Cells(now, differs & has_column, self.groups[places]),
        ]

    def census(self, changes: Sequence[Cells]) -> Sums:
        """Returns, for each slot, what this site has of the intake in it."""
        intakes, here = self.ledger.intakes, self._images_here()
        changed = changes[FILLED].is_changed.any(1) | changes[CORRECTED].is_changed.any(1)
        figures = {
            "share": here / here.new_tensor([intake.images for intake in intakes]),
            "released": here.new_tensor([intake.is_released for intake in intakes]),
            "changed": self.ledger.intake_of[changed].bincount(minlength=len(intakes)).double(),
        }
        slots = torch.tensor([intake.slot for intake in intakes], dtype=torch.int64)
        return {
            name: here.new_zeros(SLOTS).index_add(0, slots[slots != OWN], each[slots != OWN])
            for name, each in figures.items()
        }

    def left_out(self, whole_slots: Tensor | None, fewest_images: int = 0) -> int:
        """Returns how many images are here whose intakes would serve, but may not be in a sum."""
        is_kept_back = self._has_labels() & ~self._is_usable(whole_slots, fewest_images)
        return int(self._images_here()[is_kept_back].sum())

    def take_in(
        self, new: Tensor, cells: Cells, told: Columns, slot: int, images: int, groups: int
    ) -> None:
        """Adds this site's part of an intake that has so many images and groups in all."""
        own_groups = len(cells.groups.unique())
        if groups < max(MIN_GROUPS, own_groups) or images < max(groups, len(new)):
            raise BadQuery(f"an intake needs {MIN_GROUPS} groups, and this site's among them")
        if slot != OWN and any(intake.slot == slot for intake in self.ledger.intakes):
            raise BadQuery("that slot is taken by another intake")
        variance = JITTER_GROUPS / min(groups, _DISTRUST * self.company * own_groups)
        intake = Intake(slot, images, variance)
        self._add_draws(intake, cells, told)
        keys = self.keys[torch.searchsorted(self.places, new)]
        members = cells.groups.unique(return_inverse=True)[1]
        first_keys = keys.new_zeros(own_groups).scatter_reduce(
            0, members, keys, "amin", include_self=False
        )
        self.ledger.add(intake, keys, first_keys[members])
        values = self.ledger.cells_in(self.columns)
        values[-len(new) :], is_set = cells.values, torch.zeros_like(values, dtype=torch.bool)
        is_set[-len(new) :] = cells.is_changed & told.joins
        self.ledger.set_cells(self.columns, values, is_set)
        self._store()

    def correct(self, changes: Sequence[Cells], told: Sequence[Columns], slots: Tensor) -> None:
        """Takes in changed cells. Every image of an intake that has one gets more jitter, at every
        site, as the changed images would otherwise stand out within their intake.

        Args:
            slots: Whether any site has such a cell in each slot's intake.
        """
        is_set = torch.zeros_like(changes[FILLED].is_changed)
        for kind in (FILLED, CORRECTED):
            is_set |= changes[kind].is_changed & told[kind].joins
        if not (told[FILLED].joins.any() or told[CORRECTED].joins.any()):
            return
        for place, (intake, has) in enumerate(
            zip(self.ledger.intakes, self._has_columns(), strict=True)
        ):
            rows = self.ledger.intake_of == place
            if is_set[rows].any() or (intake.slot != OWN and slots[intake.slot]):
                for kind, applies in ((FILLED, ~has), (CORRECTED, has)):
                    cells = Cells(*(part[rows] for part in changes[kind]))
                    self._add_draws(
                        intake, cells, told[kind]._replace(joins=told[kind].joins & applies)
                    )
        self.ledger.set_cells(self.columns, changes[FILLED].values, is_set)
        self._store()

    def _add_draws(self, intake: Intake, cells: Cells, told: Columns) -> None:
        for column in told.joins.nonzero()[:, 0].tolist():
            name, scale = self.columns[column], 1.0
            fill = intake.fills.setdefault(name, float(told.means[column]))
            draws = intake.scales.setdefault(name, [])
            if self.is_number[column]:
                own = cells.values[cells.is_changed[:, column], column] - fill
                least = math.sqrt(own.square().nanmean().nan_to_num()) / _DISTRUST
                scale = max(draws[0] if draws else float(told.scales[column]), least)
            draws.append(scale)

    def _is_usable(self, whole_slots: Tensor | None, fewest_images: int = 0) -> Tensor:
        """Returns whether each intake is whole and large enough, and has any of the columns."""
        sizes = torch.tensor([intake.images for intake in self.ledger.intakes])
        return self._is_whole(whole_slots) & (sizes >= fewest_images) & self._has_labels()

    def _is_whole(self, whole_slots: Tensor | None) -> Tensor:
        held = self.ledger.intake_of.bincount(minlength=len(self.ledger.intakes))
        is_whole = [
            intake.slot == OWN or (whole_slots is not None and bool(whole_slots[intake.slot]))
            for intake in self.ledger.intakes
        ]
        return torch.tensor(is_whole, dtype=torch.bool) & (self._images_here() == held)

    def _has_labels(self) -> Tensor:
        return self._has_columns().any(dim=1) | (not self.columns)

    def _has_columns(self) -> Tensor:
        has = [[name in intake.scales for name in self.columns] for intake in self.ledger.intakes]
        return torch.tensor(has, dtype=torch.bool).view(len(has), len(self.columns))

    def _images_here(self) -> Tensor:
        here = self.ledger.intake_of[self._place_of >= 0]
        return here.bincount(minlength=len(self.ledger.intakes)).double()

    def _store(self) -> None:
        self.ledger.write()
        self._match()

    def _match(self) -> None:
        entry_of = {key: entry for entry, key in enumerate(self.ledger.keys.tolist())}
        entries = [entry_of.get(key, -1) for key in self.keys.tolist()]
        self._entry_at = torch.tensor(entries, dtype=torch.int64)
        self._place_of = torch.full_like(self.ledger.keys, -1)
        self._place_of[self._entry_at[self._entry_at >= 0]] = self.places[self._entry_at >= 0]
        self._place_of[torch.isin(self._place_of, self.barred)] = -1
