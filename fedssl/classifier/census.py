"""Counts come first, so that no sum, and no difference of sums, is over fewer than 3 images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedssl.classifier.ridge import Ask, Sums
from fedssl.options.limits import how_many
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE

FEWEST_IMAGES = 3


class WouldIsolate(Exception):
    """The sums of the sites that are here would differ from earlier ones by too few images."""


@dataclass
class Census:
    """Sorts the sites into groups that have been in the same evaluations so far.

    Whatever the server can subtract is then a sum of whole groups. So it is enough that a group
    sends a class only if it has enough images of it.

    Attributes:
        groups: That of each site, by its id.
        counts: For each group, its labels in each class, and last its images to guess at.
        share: How much of its labels each site uses. It never changes, or sums would differ.
        with_val: Whether the validation labels are too few to choose by, and so are fitted too.
        may_take_val: Whether they may be.
        is_strict: Whether a group can never be parted, as counts do not tell what that would show.
    """

    groups: dict[int, int] = field(default_factory=dict)
    counts: list[list[float]] = field(default_factory=list)
    share: float = 1.0
    with_val: bool = False
    may_take_val: bool = True
    is_strict: bool = False

    def __post_init__(self) -> None:
        self.terms: Sums = {}  # those of the last count

    def guarded(
        self,
        ask: Ask,
        sites: int,
        present: Callable[[], Sequence[int]],
        apart: bool,
        most: float | None,
    ) -> Ask:
        """Counts, and returns a way to ask that leaves out what is too few.

        Args:
            present: The ids of those that replied.
            apart: Whether the server sees each site's own sums.
            most: How many labels all may use together, or what share.
        """
        known = len(self.counts)
        groups = torch.tensor([self.groups.get(id, known + id * apart) for id in range(sites)])

        def terms() -> Sums:
            settled = {name: torch.tensor(getattr(self, name)) for name in ("share", "with_val")}
            return settled | {"groups": groups}

        found = ask("census", terms())
        if not known:
            labels = max(float(found["counts"][:, :-1].sum()), 1)
            self.share = min((how_many(most, labels) or labels) / labels, 1)
            self.with_val = self.may_take_val and bool(0 < found["val"] < FEWEST_TO_VALIDATE)
            found = ask("census", terms()) if self.share < 1 or self.with_val else found
        self._regroup(counts := found["counts"].round(), {id: int(groups[id]) for id in present()})
        is_open = counts >= FEWEST_IMAGES
        opened, self.withheld = (counts * is_open).sum(0), (counts * ~is_open).sum(0)
        self.terms = told = terms() | {"is_open": is_open}

        def guarded(question: str, given: Sums) -> Sums:
            return {"counts": opened} if question == "counts" else ask(question, given | told)

        return guarded

    def _regroup(self, counts: Tensor, present: dict[int, int]) -> None:
        known = len(self.counts)
        before = torch.tensor(self.counts, dtype=counts.dtype).view(known, counts.shape[1])
        now = torch.cat([counts, counts.new_zeros(known, counts.shape[1])])[:known]
        absent, was_open = before - now, before >= FEWEST_IMAGES
        is_parted = (now > 0) & (absent != 0) & self.is_strict
        if (was_open & (_is_too_few(now) | _is_too_few(absent.abs()) | is_parted)).any():
            raise WouldIsolate
        after = dict(enumerate(self.counts))
        for group in sorted(set(present.values())):
            after[group] = counts[group].tolist()
            members = [id for id, own in self.groups.items() if own == group]
            if gone := [id for id in members if id not in present]:
                after[apart := max(len(counts), *after) + 1] = absent[group].tolist()
                self.groups |= dict.fromkeys(gone, apart)
        numbers = {group: number for number, group in enumerate(after)}
        self.groups = {id: numbers[group] for id, group in (self.groups | present).items()}
        self.counts = list(after.values())


def _is_too_few(counts: Tensor) -> Tensor:
    return (counts > 0) & (counts < FEWEST_IMAGES)
