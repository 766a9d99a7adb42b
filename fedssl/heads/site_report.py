"""What the classifier is worth to one site. All of it is computed there."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedssl.evaluation.fairness import ClientTest, Score
from fedssl.evaluation.features import Features
from fedssl.heads.census import Census
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted
from fedssl.heads.fitting import fit
from fedssl.heads.left_out_predictions import left_out_predictions
from fedssl.heads.own_head import own_head
from fedssl.heads.site import HeadSite
from fedssl.heads.site_images import MAX_UNLABELLED, Catalogue
from fedssl.heads.sums import Sums
from fedssl.heads.tallies import effective_sample_size, group_sizes
from fedssl.heads.tasks import Classes, Numbers
from fedssl.models.classifier import save_own_head
from fedssl.storage.site_table import ADMITTED, GAINS, SiteRow

# With fewer test groups, a site is also scored on its labels.
_FEW_TO_TEST = 10


class HeadWithFeatures(NamedTuple):
    """A head, and the features of the encoder that it is for."""

    features: Features
    fitted: Fitted


class _EqualImages(NamedTuple):
    """Images to score on, by their groups. Each counts the same."""

    groups: Tensor
    weights: None = None
    is_shared: bool = False

    def score(self, is_right: np.ndarray) -> Score:
        return Score(float(is_right.mean()), effective_sample_size(group_sizes(self.groups)))


@dataclass
class SiteReport:
    """One client's row of `sites.csv`, and its own head.

    Attributes:
        site: The one that answers for the client, with the features of the shipped classifier.
        member: The client's place in the catalogue.
        terms: Those on which the shipped head was fitted.
    """

    site: HeadSite
    catalogue: Catalogue
    client_index: int
    terms: Sums

    def row(
        self,
        shipped: HeadWithFeatures,
        first: Features,
        frozen: Fitted | None,
        trained_alone: Callable[[], Features | None],
    ) -> "SiteRowResult":
        """Scores the shipped classifier against what the client would have had without it.

        Args:
            first: The features of the encoder that the run began with.
            frozen: The shared head on those, if that encoder was a trained one.
            trained_alone: Returns the features of an encoder that the client trains by itself.
        """
        own = self._own(shipped)
        heads = {"federated": shipped, "own": HeadWithFeatures(shipped.features, own)}
        heads |= {"frozen": HeadWithFeatures(first, frozen)} if frozen else {}
        if untouched := self._alone(first):
            heads["untouched"] = untouched
            if features := trained_alone():
                heads["alone"] = (
                    untouched if features is first else self._alone(features) or untouched
                )
        return SiteRowResult(self, shipped, own, self._figures(heads), self._admitted(heads))

    def _alone(self, features: Features) -> HeadWithFeatures | None:
        """Returns the head that the client can fit on these features without the others."""
        task = self.site.task
        changes = {"steps": 0, "sensitivity": None, "epsilon": None, "is_gated": False}
        changes["has_sites"] = False
        task = task.bind(task.outputs, replace(task.settings, min_classes=1, **changes))  # type: ignore[arg-type]
        site = HeadSite(
            task, self.catalogue.site_images(features, [self.client_index]), may_use_share=True
        )
        census = Census(settled={name: float(value) for name, value in self._settled.items()})
        fitted = fit(task, site.answer, census, is_whole=False)
        return HeadWithFeatures(features, fitted) if fitted else None

    def _own(self, shipped: HeadWithFeatures) -> Fitted:
        """Returns the client's own head, or the shipped one if that is no worse."""
        task, (features, fitted) = self.site.task, shipped
        if (
            not (isinstance(task, Classes) and fitted.left_out_args)
            or fitted.threshold_offset.any()
        ):
            return fitted
        mine = HeadSite(
            task, self.catalogue.site_images(features, [self.client_index]), may_use_share=True
        )
        places = mine.images.splits["all"]

        def chunks() -> Iterator[Examples]:
            for examples in self.site.chunks("train", self.terms):
                yield examples.where(torch.isin(examples.images, places))

        parts = (mine.places(split, self._settled) for split in ("train", "unlabelled"))
        sample = torch.cat([part[:MAX_UNLABELLED] for part in parts])
        logits = fitted.head(mine.images.features(sample))
        head = own_head(task, chunks, logits, fitted.head, fitted.left_out_args)
        # It was chosen on the site's real mix of classes, so its logits need no shift.
        return Fitted(head) if head else fitted

    def _figures(self, heads: dict[str, HeadWithFeatures]) -> Sums:
        """Returns each kind of head's score with its effective sample size, each gain with its
        variance, and the number of the client's labels. All of them are finite."""
        holding = self.catalogue.site_images(heads["federated"].features, [self.client_index])
        labels = HeadSite(self.site.task, holding, may_use_share=True).places(
            "train", self._settled
        )
        figures: dict[str, list[float]] = {"labels": [len(labels)]}
        test, right = self._test(), {}
        for kind, scored in heads.items() if len(test.rows) and self.catalogue.is_allowed else ():
            found, truths = (
                t.cpu() for t in scored.features.labelled("test", torch.from_numpy(test.rows))
            )
            outputs = scored.fitted.head(found)
            if isinstance(self.site.task, Numbers) and kind != "own":
                figures |= self._by_target(kind, outputs, truths, scored.fitted)
            if not np.isnan(
                each := self._rightness(outputs + scored.fitted.threshold_offset, truths)
            ).all():
                right[kind] = np.where(np.isnan(each), np.nanmean(each), each)
                figures[kind] = list(test.score(right[kind]) or ())
        figures |= _gains(test, right)
        if self.catalogue.is_allowed and test.images.worth(test.rows, test.weights) < _FEW_TO_TEST:
            figures |= self._with_left_out(heads, test, right)
        return {name: torch.tensor(own, dtype=torch.float64) for name, own in figures.items()}

    def _with_left_out(
        self, heads: dict[str, HeadWithFeatures], test: ClientTest, right: dict[str, np.ndarray]
    ) -> dict[str, list[float]]:
        """Returns the shared head's score on the few test images and the site's left-out labels.

        The gains stay on the test images. A site's own few labels make a head that suffers far
        more from leaving one out than the shared head does, so joining would always seem to pay.
        """
        features, fitted = heads["federated"]
        holding = self.catalogue.site_images(features, [self.client_index])
        left_out = left_out_predictions([self.site], self.terms, fitted.left_out_args)
        if (
            not left_out
            or not (is_own := torch.isin(left_out.indices, holding.splits["all"])).any()
        ):
            return {}
        rows = test.rows[: 0 if test.is_shared else None]
        tested = self.catalogue.indices("test", torch.from_numpy(rows))
        both = _EqualImages(holding.groups[torch.cat([tested, left_out.indices[is_own]])])
        is_right = (left_out.predicted_classes(fitted.threshold_offset) == left_out.labels)[
            is_own
        ].numpy()
        score = both.score(np.concatenate([right.get("federated", rows)[: len(rows)], is_right]))
        same = (
            k for k, own in heads.items() if torch.equal(own.fitted.head.bias, fitted.head.bias)
        )
        figures = {kind: list(score) for kind in same if kind not in ("untouched", "alone")}
        return figures | {"scored": [len(rows), len(is_right)]}

    def _admitted(self, heads: dict[str, HeadWithFeatures]) -> dict[str, list[float]]:
        """Returns the scores and gains on the test labels that the gate has let in, if it has one.

        A site that keeps its row to itself still adds these to a masked sum.
        """
        if not (gate := self.site.gate):
            return {}
        places = gate.admitted("test", self.terms, self.site.width)
        test, truths = _EqualImages(gate.images.groups[places]), gate.annotations(places, "test")
        figures: dict[str, list[float]] = {"images": [len(places)]}
        right = {}
        for kind, (features, fitted) in heads.items() if len(places) else ():
            outputs = fitted.head(self.catalogue.feature_reader(features)(places))
            if not np.isnan(
                each := self._rightness(outputs + fitted.threshold_offset, truths)
            ).all():
                right[kind] = np.where(np.isnan(each), np.nanmean(each), each)
                figures[kind] = list(test.score(right[kind]))
        return {ADMITTED + name: own for name, own in (figures | _gains(test, right)).items()}

    @property
    def _settled(self) -> Sums:
        return {name: self.terms[name] for name in ("share", "with_val") if name in self.terms}

    def _test(self) -> ClientTest:
        test = ClientTest.of(self.client_index, self.catalogue.data, self.catalogue.assignment)
        if not self.site.gate:
            return test
        places = self.catalogue.indices("test", torch.from_numpy(test.rows))
        is_fair = torch.isin(places, self.site.gate.never_fitted(places)).numpy()
        return test._replace(rows=test.rows[is_fair], weights=test.weights[is_fair])

    def _rightness(self, decisive: Tensor, truths: Tensor) -> np.ndarray:
        """Returns whether each image is right, or what share of its findings is."""
        if not (numbers := self.site.task.outputs.numbers):
            return (decisive.argmax(dim=1) == truths).double().numpy()
        is_right = ((decisive > 0) == truths).double()
        is_left_out = truths.isnan() | torch.tensor(numbers)
        return is_right.masked_fill(is_left_out, torch.nan).nanmean(1).numpy()

    def _by_target(
        self, kind: str, outputs: Tensor, truths: Tensor, fitted: Fitted
    ) -> dict[str, list[float]]:
        """A finding that the site never has, or always has, has no AUROC and so no figure."""
        task = self.site.task
        columns = task.scores(
            task.tally(outputs, truths.double(), fitted.decision_tensors), fitted
        ).columns
        scores = [
            columns["mean_error" if is_number else "auroc"][place]
            for place, is_number in enumerate(task.outputs.numbers)
        ]
        places = [place for place, score in enumerate(scores) if math.isfinite(score)]
        return {f"{kind}/targets": [*places], f"{kind}/scores": [scores[k] for k in places]}


class SiteRowResult(NamedTuple):
    """What a site ends with.

    Attributes:
        own: The site's own head, or the shipped one if that is no worse.
        figures: Those of its row, which it sends only if it agrees.
        admitted: Those for the masked sum over all sites, if it has a gate.
    """

    report: SiteReport
    shipped: HeadWithFeatures
    own: Fitted
    figures: Sums
    admitted: dict[str, list[float]]

    def save(self, folder: Path, name: str) -> SiteRow:
        """Writes the site's own head under this name, and returns its row."""
        save_own_head(self.own.decision_tensors, self.shipped.fitted.head.bias, folder, name)
        images = len(self.report.catalogue.assignment.members[self.report.client_index])
        figures = {key: own.tolist() for key, own in self.figures.items()}
        return SiteRow(name, images, figures | self.admitted)


def _gains(test: ClientTest | _EqualImages, right: dict[str, np.ndarray]) -> dict[str, list[float]]:
    gains: dict[str, list[float]] = {}
    for gain, (better, *others) in GAINS.items():
        if better in right and (other := next((k for k in others if k in right), None)):
            mean, images = test.score(differences := right[better] - right[other]) or (0, 1)
            squares = np.average((differences - mean) ** 2, weights=test.weights)
            # As if one more image had differed, or a few that all agree would look certain.
            gains[gain] = [mean, (squares + 1 / images) / images, test.is_shared]
    return gains
