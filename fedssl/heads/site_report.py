"""Computes, at a site, its row of `sites.csv`: how much it gained by joining the federation.

The row compares up to five *kinds* of head on the site's test images:

- `untouched` is fitted on the site's labels alone, on the encoder that the run began with.
- `alone` is the same on an encoder that the site has trained by itself.
- `frozen` is fitted on all sites' labels, on the encoder that the run began with.
- `federated` is the classifier that the run ships.
- `own` is that classifier personalised for the site (see `own_head.py`).

A *gain* is the difference between the scores of two kinds. The *figures* of a row are named lists
of numbers, whose keys `SiteRow` describes. A *group* is the images of one patient, slide or scene.
"""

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

# A site with fewer test groups than this is also scored on its left-out training labels.
_MIN_TEST_GROUPS = 10

Figures = dict[str, list[float]]
# For each kind of head, whether it gets each image right, or what share of its findings.
Correctness = dict[str, np.ndarray]


class HeadWithFeatures(NamedTuple):
    """A fitted head, and the features of the encoder that it was fitted on."""

    features: Features
    fitted: Fitted


class _UnweightedTest(NamedTuple):
    """Stands in for a `ClientTest` in which every image counts the same and is the site's own."""

    groups: Tensor
    weights: None = None
    is_shared: bool = False

    def score(self, is_right: np.ndarray) -> Score:
        """Returns the mean of the images' results, with their effective sample size."""
        return Score(float(is_right.mean()), effective_sample_size(group_sizes(self.groups)))


@dataclass
class SiteReport:
    """Scores one client by the share of its test images that each kind of head gets right.

    Attributes:
        site: The site that answers for this client, with the shipped classifier's features. In a
            simulation it may hold other clients' images too.
        catalogue: The images and labels, and which client holds each.
        client_index: The client's number in the catalogue.
        terms: The tensors that tell a site which of its images the run's head was fitted on. They
            are `Census.terms`, without `terms/` in their keys.
    """

    site: HeadSite
    catalogue: Catalogue
    client_index: int
    terms: Sums

    def row(
        self,
        shipped: HeadWithFeatures,
        initial: Features,
        frozen: Fitted | None,
        trained_alone: Callable[[], Features | None],
    ) -> "SiteRowResult":
        """Scores the shipped classifier against what the client would have had without it.

        Args:
            shipped: The classifier that the run ships.
            initial: The features of the encoder that the run began with.
            frozen: The shared head on those features, if that encoder was a trained one.
            trained_alone: A function that returns the features of an encoder that the client trains
                by itself, or None if the run does not ask for that.
        """
        own = self._personalise(shipped)
        heads = {"federated": shipped, "own": HeadWithFeatures(shipped.features, own)}
        if frozen:
            heads["frozen"] = HeadWithFeatures(initial, frozen)
        if untouched := self._fit_alone(initial):
            heads["untouched"] = untouched
            features = trained_alone()
            if features is initial:  # nothing trains
                heads["alone"] = untouched
            elif features:
                heads["alone"] = self._fit_alone(features) or untouched
        figures = as_tensors(self._figures(heads))
        return SiteRowResult(self, shipped, own, figures, self._admitted_figures(heads))

    @property
    def _settled_terms(self) -> Sums:
        """The terms `share` and `with_val`, which say which labels the run's head was fitted on."""
        return {name: self.terms[name] for name in ("share", "with_val") if name in self.terms}

    def _client_site(self, features: Features) -> HeadSite:
        """Returns a site with only this client's images, and no gate."""
        images = self.catalogue.site_images(features, [self.client_index])
        return HeadSite(self.site.task, images, may_use_share=True)

    def _fit_alone(self, features: Features) -> HeadWithFeatures | None:
        """Returns a head fitted on this client's labels alone, or None if they are too few."""
        task = self.site.task
        settings = replace(
            task.settings,
            min_classes=1,
            steps=0,
            sensitivity=None,
            epsilon=None,
            is_gated=False,
            has_sites=False,
        )
        site = replace(self._client_site(features), task=task.bind(task.outputs, settings))
        census = Census(settled={name: float(term) for name, term in self._settled_terms.items()})
        fitted = fit(site.task, site.answer, census, is_whole=False)
        return HeadWithFeatures(features, fitted) if fitted else None

    def _personalise(self, shipped: HeadWithFeatures) -> Fitted:
        """Returns the client's own head, or the shipped one if that is no worse.

        Only a head for classes is personalised, and only if its thresholds have no offset.
        """
        task, (features, fitted) = self.site.task, shipped
        has_fixed_sensitivity = fitted.threshold_offset.any()
        if not (isinstance(task, Classes) and fitted.left_out_args) or has_fixed_sensitivity:
            return fitted
        client = self._client_site(features)

        def labelled_chunks() -> Iterator[Examples]:
            for examples in self.site.chunks("train", self.terms):
                yield examples.where(torch.isin(examples.indices, client.images.splits["all"]))

        parts = (client.indices(split, self._settled_terms) for split in ("train", "unlabelled"))
        sample = torch.cat([part[:MAX_UNLABELLED] for part in parts])
        logits = fitted.head(client.images.features(sample))
        head = own_head(task, labelled_chunks, logits, fitted.head, fitted.left_out_args)
        # It was chosen on the site's real shares of the classes, so it needs no prior shift.
        return Fitted(head) if head else fitted

    def _figures(self, heads: dict[str, HeadWithFeatures]) -> Figures:
        """Returns the row's figures, all finite: the count of labels, the scores and the gains."""
        client = self._client_site(heads["federated"].features)
        figures: Figures = {"labels": [len(client.indices("train", self._settled_terms))]}
        if not self.catalogue.is_allowed:
            return figures
        test = self._client_test()
        correctness: Correctness = {}
        for kind, (features, fitted) in heads.items() if len(test.rows) else ():
            inputs, truths = features.labelled("test", torch.from_numpy(test.rows))
            outputs, truths = fitted.head(inputs.cpu()), truths.cpu()
            if isinstance(self.site.task, Numbers) and kind != "own":
                figures |= self._scores_by_target(kind, outputs, truths, fitted)
            if (is_right := self._is_right(outputs, truths, fitted)) is not None:
                correctness[kind] = is_right
                figures[kind] = list(test.score(is_right) or ())
        figures |= _gains(test, correctness)
        if test.images.effective_sample_size(test.rows, test.weights) < _MIN_TEST_GROUPS:
            figures |= self._figures_with_left_out(heads, test, correctness)
        return figures

    def _figures_with_left_out(
        self, heads: dict[str, HeadWithFeatures], test: ClientTest, correctness: Correctness
    ) -> Figures:
        """Scores the shipped head on the site's few test images and its training labels together.

        Each training label is predicted by the head fitted without its group. The figures are the
        score of each kind that is the shipped head, and `scored`: the numbers of test images and of
        training labels.

        The gains stay on the test images. A head on the site's few labels suffers far more from
        leaving one out than the shared head does, so joining would always seem to pay.
        """
        features, fitted = heads["federated"]
        images = self._client_site(features).images
        left_out = left_out_predictions([self.site], self.terms, fitted.left_out_args)
        if not left_out:
            return {}
        is_clients = torch.isin(left_out.indices, images.splits["all"])
        if not is_clients.any():
            return {}

        test_rows = test.rows[:0] if test.is_shared else test.rows
        test_indices = self.catalogue.indices("test", torch.from_numpy(test_rows))
        right_on_test = correctness["federated"] if len(test_rows) else np.zeros(0)
        predictions = left_out.predicted_classes(fitted.threshold_offset)
        right_left_out = (predictions == left_out.labels)[is_clients].numpy()
        groups = images.groups[torch.cat([test_indices, left_out.indices[is_clients]])]
        score = _UnweightedTest(groups).score(np.concatenate([right_on_test, right_left_out]))

        figures: Figures = {
            kind: list(score)
            for kind in ("federated", "own", "frozen")
            if kind in heads and torch.equal(heads[kind].fitted.head.bias, fitted.head.bias)
        }
        return figures | {"scored": [len(test_rows), len(right_left_out)]}

    def _admitted_figures(self, heads: dict[str, HeadWithFeatures]) -> Figures:
        """Returns the scores and gains on the test labels that the site's gate has admitted.

        Their keys start with `ADMITTED`, and there are none without a gate. A site that keeps its
        row to itself still adds these to a secure sum over all sites.
        """
        if not (gate := self.site.gate):
            return {}
        indices = gate.admitted("test", self.terms, self.site.width)
        test, truths = (
            _UnweightedTest(gate.images.groups[indices]),
            gate.annotations(indices, "test"),
        )
        figures: Figures = {"images": [len(indices)]}
        correctness: Correctness = {}
        for kind, (features, fitted) in heads.items() if len(indices) else ():
            outputs = fitted.head(self.catalogue.feature_reader(features)(indices))
            if (is_right := self._is_right(outputs, truths, fitted)) is not None:
                correctness[kind] = is_right
                figures[kind] = list(test.score(is_right))
        figures |= _gains(test, correctness)
        return {ADMITTED + name: values for name, values in figures.items()}

    def _client_test(self) -> ClientTest:
        """Returns the client's test images, less any whose group an earlier run has fitted on."""
        test = ClientTest.of(self.client_index, self.catalogue.data, self.catalogue.assignment)
        if not self.site.gate:
            return test
        indices = self.catalogue.indices("test", torch.from_numpy(test.rows))
        is_unseen = torch.isin(indices, self.site.gate.never_fitted(indices)).numpy()
        return test._replace(rows=test.rows[is_unseen], weights=test.weights[is_unseen])

    def _is_right(self, outputs: Tensor, truths: Tensor, fitted: Fitted) -> np.ndarray | None:
        """Returns 1 or 0 for each image's class, or the share of its findings that are right.

        An image without an assessed finding gets the mean of the others. If none has one, as when
        all targets are numbers, it returns None.
        """
        margins = outputs + fitted.threshold_offset
        if not self.site.task.outputs.targets:
            return (margins.argmax(dim=1) == truths).double().numpy()
        is_ignored = truths.isnan() | torch.tensor(self.site.task.outputs.numbers)
        is_right = ((margins > 0) == truths).double().masked_fill(is_ignored, torch.nan)
        shares = is_right.nanmean(1).numpy()
        if np.isnan(shares).all():
            return None
        return np.where(np.isnan(shares), np.nanmean(shares), shares)

    def _scores_by_target(
        self, kind: str, outputs: Tensor, truths: Tensor, fitted: Fitted
    ) -> Figures:
        """Returns each finding's AUROC and each number's mean error, for one kind of head.

        `KIND/scores` has the scores, and `KIND/targets` the index of each one's target. A finding
        that the site never has, or always has, has no AUROC and is left out.
        """
        task = self.site.task
        tally = task.tally(outputs, truths.double(), fitted.decision_tensors)
        columns = task.scores(tally, fitted).columns
        scores = [
            columns["mean_error" if is_number else "auroc"][target]
            for target, is_number in enumerate(task.outputs.numbers)
        ]
        scored = [target for target, score in enumerate(scores) if math.isfinite(score)]
        return {f"{kind}/targets": [*scored], f"{kind}/scores": [scores[k] for k in scored]}


class SiteRowResult(NamedTuple):
    """The result of `SiteReport.row`: a site's own head, and the figures of its row.

    Attributes:
        report: The `SiteReport` that computed this result.
        shipped: The classifier that the run ships.
        own: The site's own head, or the shipped one if that is no worse.
        figures: The figures of its row, which a real site sends only if its policy allows that.
        admitted: The figures for the secure sum over all sites, if the site has a gate.
    """

    report: SiteReport
    shipped: HeadWithFeatures
    own: Fitted
    figures: Sums
    admitted: Figures

    def save(self, folder: Path, name: str) -> SiteRow:
        """Writes the site's own head into the folder under the site's name, and returns its row."""
        save_own_head(self.own.decision_tensors, self.shipped.fitted.head.bias, folder, name)
        images = len(self.report.catalogue.assignment.members[self.report.client_index])
        figures = {key: values.tolist() for key, values in self.figures.items()}
        return SiteRow(name, images, figures | self.admitted)


def as_tensors(figures: Figures) -> Sums:
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in figures.items()}


def _gains(test: ClientTest | _UnweightedTest, correctness: Correctness) -> Figures:
    """Returns each gain's mean, its variance, and whether other sites have the same test images."""
    gains: Figures = {}
    for gain, (kind, *baselines) in GAINS.items():
        baseline = next((name for name in baselines if name in correctness), None)
        if kind not in correctness or not baseline:
            continue
        differences = correctness[kind] - correctness[baseline]
        mean, sample_size = test.score(differences) or (0, 1)
        variance = np.average((differences - mean) ** 2, weights=test.weights)
        # Add the variance of one more differing image, or a few that agree would look certain.
        gains[gain] = [mean, (variance + 1 / sample_size) / sample_size, test.is_shared]
    return gains
