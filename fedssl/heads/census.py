"""Counts the sites' labels before a head is fitted, and settles which of them are used.

The outcome is the *terms*: a few tensors that the server sends with every later query, so that all
sums are over the same images. Where the sites have gates (see `fedssl.heads.gate`), the census also
has them admit new labels, and tells the user which labels the gates *kept back*. Those are of two
kinds:

- A *waiting* label is new or changed, and too few other changes have come with it.
- A *left-out* label was admitted, but images that were admitted with it are now missing. This has
  nothing to do with the cross-validation that `has_left_out_scores` refers to.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fedssl.heads.gate.admission import Admission, admit
from fedssl.heads.gate.rules import MIN_GROUPS
from fedssl.heads.site import TERMS
from fedssl.heads.sums import Ask, Sums, with_arguments
from fedssl.heads.task import Task
from fedssl.options.limits import how_many
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE
from fedssl.site.messages import nest


@dataclass
class Census:
    """What the server knows about the sites' labels. One census serves all fits of a run.

    Attributes:
        limit: How many labels all sites together may use. A value up to 1 is a fraction. The limit
            is None if there is no limit, or if the sites have applied it themselves.
        may_fit_val: Whether validation labels may be fitted when they are too few to validate on.
        settled: The `share` of its labels that each site uses, and `with_val`, whether it fits on
            its validation labels too. The first count sets both, so all rounds use the same labels.
        terms: The terms of the latest count. Their keys start with `terms/`.
        sizes: How many images and groups each split's sums are over, as in `train/groups`.
        admission: What the gates admitted and kept back in the latest count, if there are gates.
        has_left_out_scores: Whether the task can score its training labels by leaving out each
            group in turn.
    """

    limit: float | None = None
    may_fit_val: bool = True
    settled: dict[str, float] = field(default_factory=dict)
    terms: Sums = field(default_factory=dict)
    sizes: Sums = field(default_factory=dict)
    admission: Admission | None = None
    has_left_out_scores: bool = True

    def take(self, task: Task, ask: Ask) -> Ask:
        """Counts the labels, has any gates admit what they can, and returns the `ask` to fit with.

        The given `ask` sends a query to all sites and sums their answers. The returned one also
        adds the terms to every query, and answers the query `sizes` with `self.sizes`.
        """
        counts = ask("census", self._settled_terms())
        self.has_left_out_scores = task.reads == "pooled"
        if not self.settled:
            self._settle(task, counts)
            if self.settled["share"] < 1 or self.settled["with_val"]:
                counts = ask("census", self._settled_terms())
        self.terms = self._settled_terms()
        if task.settings.is_gated:
            self.admission = admit(task, with_arguments(ask, self.terms), counts, _as_terms)
            self.terms, counts = self.terms | self.admission.terms, self.admission.sizes
        self.sizes = {name: count.round() for name, count in counts.items()}
        ask_with_terms = with_arguments(ask, self.terms)
        return lambda name, args: self.sizes if name == "sizes" else ask_with_terms(name, args)

    @property
    def has_enough_labels(self) -> bool:
        """Whether there are labels to fit on, and at least as many as the gates have left out.

        A head on the lesser part of the labels must not replace an earlier one that had them all.
        """
        usable = float(self.sizes["train/images"])
        left_out = self.admission.left_out if self.admission else 0
        return usable > 0 and left_out <= usable

    @property
    def has_kept_back(self) -> bool:
        """Whether the gates kept any training label out of the latest fit."""
        return bool(self.admission and (self.admission.waiting or self.admission.left_out))

    @property
    def lacks_val(self) -> bool:
        """Whether there are validation labels, but the gates let none of them be scored."""
        return bool(self.admission and self._is_all_kept_back(self.admission, "val"))

    def metrics(self) -> dict[str, float]:
        """Returns how many training and held-out labels are waiting, if the sites have gates."""
        if not self.admission:
            return {}
        held_out = sum(self.admission.held_out_waiting.values())
        return {"waiting_labels": self.admission.waiting, "waiting_held_out": held_out}

    def remarks(self, ledgers: Path | None = None) -> Iterator[str]:
        """Yields a line for the user on each kind of image that the gates kept out of the fit.

        Args:
            ledgers: The folder with a simulation's ledgers, to name in a remedy. Real sites each
                have their own.
        """
        if not (admission := self.admission):
            return
        if admission.waiting:
            yield (
                f"{admission.waiting} new or changed labels are waiting at the sites, so that no "
                f"sum gives one away. They join once such changes touch {MIN_GROUPS} groups, "
                "over all sites under secure aggregation, and otherwise at one site."
            )
        if admission.left_out:
            yield f"{_describe_left_out(admission, ledgers)}."
        if admission.unlabelled_kept_back:
            yield (
                f"Self-training does without {admission.unlabelled_kept_back} images, as too few "
                "came together, or some that came with them are missing."
            )
        if line := self._describe_held_out(admission, ledgers):
            yield line

    def why_no_head(self, ledgers: Path | None = None) -> str:
        """Returns why the latest fit gave no head, and the remedy, as a clause for a message."""
        if self.admission and self.admission.left_out:
            return _describe_left_out(self.admission, ledgers)
        if self.admission and self.admission.waiting:
            return (
                f"{self.admission.waiting} labels are waiting at the sites' gates: label images of "
                f"at least {MIN_GROUPS} more groups"
            )
        return "too few of the images to fit on have labels: label images of two classes or more"

    def _settle(self, task: Task, counts: Sums) -> None:
        """Sets `settled` from the sites' summed answer to the run's first `census` query."""
        available = max(float(counts["available_labels"].round()), 1)
        allowed = how_many(self.limit, available) or available
        has_small_val = bool(0 < counts["val/effective_size"] < FEWEST_TO_VALIDATE)
        with_val = self.may_fit_val and task.may_fit_val and has_small_val
        self.settled = {"share": min(allowed / available, 1), "with_val": with_val}

    def _settled_terms(self) -> Sums:
        """Returns `settled` as scalar tensors under `terms/share` and `terms/with_val`."""
        values = self.settled.items()
        return _as_terms({name: torch.tensor(float(v), dtype=torch.float64) for name, v in values})

    def _describe_held_out(self, admission: Admission, ledgers: Path | None) -> str:
        """Returns one line on the held-out labels that are in no score, or "" if there are none."""
        waiting, left_out = admission.held_out_waiting, admission.held_out_left_out
        sentences = []
        if count := sum(waiting.values()):
            sentences.append(
                f"{count} held-out labels are waiting at the sites until {MIN_GROUPS} groups of "
                "their split are new or changed, over all sites under secure aggregation, and "
                "otherwise at one site."
            )
        if count := sum(left_out.values()):
            sentences.append(
                f"{count} held-out labels are not scored, as images that joined with them are "
                "gone, unlabelled or no longer held out: restore those, or move the val and test "
                f"files in {ledgers or 'ledgers/ at every site'} away, after which earlier scores "
                "can give away the missing images' labels."
            )
        if any(self._is_all_kept_back(admission, split) for split in waiting):
            sentences.append(
                "The scores fall back on each label, left out in turn with its group."
                if self.has_left_out_scores
                else "That split has no scores until then. With few labels, --data.test_fraction 0 "
                "fits on all of them."
            )
        return " ".join(sentences)

    def _is_all_kept_back(self, admission: Admission, split: str) -> bool:
        """Returns whether a held-out split has labels, of which the gates let none be scored."""
        kept_back = admission.held_out_waiting[split] + admission.held_out_left_out[split]
        return kept_back > 0 and not self.sizes[f"{split}/images"]


def _describe_left_out(admission: Admission, ledgers: Path | None) -> str:
    return (
        f"{admission.left_out} labels are left out, as images that joined the sums with "
        "them are missing: bring back the absent sites or images, or move "
        f"{ledgers or 'ledgers/ under the root of every site'} away, after which the earlier "
        "sums can give away the missing images' features"
    )


def _as_terms(tensors: Sums) -> Sums:
    """Prefixes the keys with `terms/`, by which a site tells terms from a query's arguments."""
    return nest(TERMS, tensors)
