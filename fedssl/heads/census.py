"""Counts come first: they settle which labels are fitted, before any sum of features is asked."""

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
    """What the server knows of the sites' labels. It lasts for a run.

    Attributes:
        limit: How many labels the sites may use together, or what share, unless they have taken
            that many themselves.
        may_fit_val: Whether validation labels that are too few to choose by are fitted too.
        settled: The `share` of its labels that each site uses, and whether that is `with_val`.
            The first count settles both, so that all rounds are fitted on the same labels.
        terms: What the last count told the sites, under the name that they expect.
        sizes: How many images and groups are in each split's sums, as in `train/groups`.
        admission: What the gates have kept back, if there are any.
        has_left_out_scores: Whether the task scores its labels, each left out in turn.
    """

    limit: float | None = None
    may_fit_val: bool = True
    settled: dict[str, float] = field(default_factory=dict)
    terms: Sums = field(default_factory=dict)
    sizes: Sums = field(default_factory=dict)
    admission: Admission | None = None
    has_left_out_scores: bool = True

    def take(self, task: Task, ask: Ask) -> Ask:
        """Counts, has the gates admit what they can, and returns a way to ask on those terms."""
        found = ask("census", self._settled_terms())
        self.has_left_out_scores = task.reads == "pooled"
        if not self.settled:
            labels = max(float(found["offered"].round()), 1)
            share = min((how_many(self.limit, labels) or labels) / labels, 1)
            may_fit_val = self.may_fit_val and task.may_fit_val
            with_val = may_fit_val and bool(0 < found["val/worth"] < FEWEST_TO_VALIDATE)
            self.settled = {"share": share, "with_val": with_val}
            if share < 1 or with_val:
                found = ask("census", self._settled_terms())
        self.terms = self._settled_terms()
        if task.settings.is_gated:
            self.admission = admit(task, with_arguments(ask, self.terms), found, _as_terms)
            self.terms, found = self.terms | self.admission.terms, self.admission.sizes
        self.sizes = {name: count.round() for name, count in found.items()}
        on_terms = with_arguments(ask, self.terms)
        return lambda name, given: self.sizes if name == "sizes" else on_terms(name, given)

    @property
    def is_enough(self) -> bool:
        """A head on the lesser part of the labels must not replace one that had them all."""
        images = float(self.sizes["train/images"])
        return images > 0 and not (self.admission and self.admission.left_out > images)

    def metrics(self) -> dict[str, float]:
        if not self.admission:
            return {}
        held_out = sum(self.admission.held_out_waiting.values())
        return {"waiting_labels": self.admission.waiting, "waiting_held_out": held_out}

    @property
    def has_kept_back(self) -> bool:
        """Whether the gates kept any label out of the last fit."""
        return bool(self.admission and (self.admission.waiting or self.admission.left_out))

    @property
    def lacks_val(self) -> bool:
        """Whether there are validation labels, of which the gates let none be scored."""
        return bool(self.admission and self._lacks(self.admission, "val"))

    def remarks(self, ledgers: Path | None = None) -> Iterator[str]:
        """Yields a line for each kind of image that the gates have kept out of the last fit.

        Args:
            ledgers: The folder of a simulation's ledgers. Real sites have their own.
        """
        if not (admission := self.admission):
            return
        if admission.waiting:
            yield (
                f"{admission.waiting} new or changed labels are waiting at the sites, so that no "
                f"sum gives one away. They join once such changes touch {MIN_GROUPS} groups, "
                "over all sites with masks and at one site without."
            )
        if admission.left_out:
            yield f"{self._left_out(ledgers)}."
        if admission.unlabelled_kept_back:
            yield (
                f"Self-training does without {admission.unlabelled_kept_back} images, as too few "
                "came together, or some that came with them are missing."
            )
        if line := self._about_held_out(admission, ledgers):
            yield line

    def why_no_head(self, ledgers: Path | None = None) -> str:
        """Returns why the last fit gave no head, and the remedy."""
        if self.admission and self.admission.left_out:
            return self._left_out(ledgers)
        if self.admission and self.admission.waiting:
            return (
                f"{self.admission.waiting} labels are waiting at the sites' gates: label images of "
                f"at least {MIN_GROUPS} more groups"
            )
        return "too few of the images to fit on have labels: label images of two classes or more"

    def _about_held_out(self, admission: Admission, ledgers: Path | None) -> str:
        """Returns one line on the held-out labels that are in no score, if there are any."""
        waiting, left_out = admission.held_out_waiting, admission.held_out_left_out
        sentences = []
        if count := sum(waiting.values()):
            sentences.append(
                f"{count} held-out labels are waiting at the sites until {MIN_GROUPS} groups of "
                "their split are new or changed, over all sites with masks and at one site without."
            )
        if count := sum(left_out.values()):
            sentences.append(
                f"{count} held-out labels are not scored, as images that joined with them are "
                "gone, unlabelled or no longer held out: restore those, or move the val and test "
                f"files in {ledgers or 'ledgers/ at every site'} away, after which earlier scores "
                "can give away the missing images' labels."
            )
        if any(self._lacks(admission, split) for split in waiting):
            sentences.append(
                "The scores fall back on each label, left out in turn with its group."
                if self.has_left_out_scores
                else "That split has no scores until then. With few labels, --data.test_fraction 0 "
                "fits on all of them."
            )
        return " ".join(sentences)

    def _lacks(self, admission: Admission, split: str) -> bool:
        kept_back = admission.held_out_waiting[split] + admission.held_out_left_out[split]
        return kept_back > 0 and not self.sizes[f"{split}/images"]

    def _left_out(self, ledgers: Path | None) -> str:
        assert self.admission
        return (
            f"{self.admission.left_out} labels are left out, as images that joined the sums with "
            "them are missing: bring back the absent sites or images, or move "
            f"{ledgers or 'ledgers/ under the root of every site'} away, after which the earlier "
            "sums can give away the missing images' features"
        )

    def _settled_terms(self) -> Sums:
        values = self.settled.items()
        return _as_terms({name: torch.tensor(float(v), dtype=torch.float64) for name, v in values})


def _as_terms(tensors: Sums) -> Sums:
    return nest(TERMS, tensors)
