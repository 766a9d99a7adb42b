"""A site's row for a task whose score is no share of right answers, from that task's own tallies.

Intervals come from the jackknife: the score is taken again without each part of the test groups.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedssl.evaluation.features import Features
from fedssl.heads.fitted import Fitted
from fedssl.heads.gate.gate import Gate
from fedssl.heads.site import HeadSite
from fedssl.heads.site_report import HeadWithFeatures, SiteReport, SiteRowResult
from fedssl.heads.sums import Sums, add_up
from fedssl.heads.task import Task
from fedssl.storage.site_table import ADMITTED, GAINS

_MOST_PARTS = 30

Figures = dict[str, list[float]]


class TalliedReport(SiteReport):
    """The report of a task with a `headline`. A site is scored on its own test images only."""

    def row(
        self,
        shipped: HeadWithFeatures,
        first: Features,
        frozen: Fitted | None,
        trained_alone: Callable[[], Features | None],
    ) -> SiteRowResult:
        alone, gate = cache(self._alone), self.site.gate
        holding = cache(lambda features: self.catalogue.site_images(features, [self.client_index]))
        own = HeadSite(self.site.task, holding(first), may_use_share=True)
        labelled = own.places("train", self._settled)
        heads = {"federated": shipped, "own": shipped}
        if (fewest := own.task.groups_for_own_head) and (fitted := alone(shipped.features)):
            has_enough = len(own.images.groups[labelled].unique()) >= fewest
            heads["own"] = HeadWithFeatures(*fitted[:2]) if has_enough else shipped
        heads |= {"frozen": HeadWithFeatures(first, frozen)} if frozen else {}
        if len(own.images.splits["test"]) and (untouched := alone(first)):
            heads["untouched"] = HeadWithFeatures(*untouched[:2])
            if features := trained_alone():
                heads["alone"] = HeadWithFeatures(*(alone(features) or untouched)[:2])

        def figures_on(places: Tensor, gate: Gate | None) -> Figures:
            site = cache(lambda features: HeadSite(own.task, holding(features), gate))
            sites = {kind: (site(each.features), each.fitted) for kind, each in heads.items()}
            return _figures(sites, self.terms, places)

        test, admitted = own.images.splits["test"], {}
        if gate:
            test, places = gate.never_fitted(test), gate.admitted("test", self.terms, 0)
            found: Figures = {**figures_on(places, gate), "images": [len(places)]}
            admitted = {ADMITTED + name: each for name, each in found.items()}
        figures = figures_on(test, None) | {"labels": [len(labelled)], "scored": [len(test), 0]}
        tensors = {name: torch.tensor(each, dtype=torch.float64) for name, each in figures.items()}
        return SiteRowResult(self, shipped, heads["own"].fitted, tensors, admitted)


def report_class(task: Task) -> type[SiteReport]:
    return TalliedReport if task.headline else SiteReport


def _figures(heads: Mapping[str, tuple[HeadSite, Fitted]], terms: Sums, places: Tensor) -> Figures:
    """Returns the figures of a `SiteRow` on the test images at these places.

    Args:
        heads: Each kind of head, with a site that has the features of its encoder.
    """
    found: dict[str, np.ndarray] = {}
    shared = heads["federated"][1]  # what a score leaves out must be the same for all heads
    for kind, (site, fitted) in heads.items() if len(places) else ():
        same = (k for k in found if _are_same(heads[k], (site, fitted)))
        known = next(same, None)
        found[kind] = found[known] if known else _jackknifed(site, fitted, shared, terms, places)
    figures: Figures = {}
    for kind, scores in found.items():
        variances = _variances(scores[1:])
        if math.isfinite(score := scores[0, 0]):
            # The table draws Wilson's interval, so it gets the count that has this variance.
            count = score * (1 - score) / variances[0] if variances[0] > 0 else len(scores) - 1
            figures[kind] = [score, max(count, 1)]
        scored = np.flatnonzero(np.isfinite(scores[0, 1:]))
        figures[f"{kind}/targets"] = scored.astype(float).tolist()
        figures[f"{kind}/scores"] = scores[0, 1 + scored].tolist()
        figures[f"{kind}/variances"] = variances[1 + scored].tolist()
    for gain, (better, *others) in GAINS.items():
        if better in figures and (other := next((k for k in others if k in figures), None)):
            differences = (found[better] - found[other])[:, :1]
            figures[gain] = [differences[0, 0], _variances(differences[1:])[0], False]
    return figures


def _are_same(first: tuple[HeadSite, Fitted], second: tuple[HeadSite, Fitted]) -> bool:
    has_same_features = first[0] is second[0]
    return has_same_features and torch.equal(first[1].head.weight, second[1].head.weight)


def _jackknifed(
    site: HeadSite, fitted: Fitted, shared: Fitted, terms: Sums, places: Tensor
) -> np.ndarray:
    """Returns a row on all images and one without each part: the headline, then each output's."""
    task, groups = site.task, site.images.groups[places].unique()
    chunks = list(site.chunks("test", terms))

    def tallies(own: Tensor) -> Iterator[Sums]:
        for chunk in chunks:
            part = chunk.where(torch.isin(chunk.images, places))
            part = part.where(torch.isin(part.groups, own))
            yield task.held_out_tallies(part, fitted.decision_tensors)

    count = min(len(groups), _MOST_PARTS)
    parts = [add_up(tallies(groups[first::count])) for first in range(count)]
    total, rows = add_up(parts), []
    for part in [{}, *parts]:
        scores = task.scores({k: t - part.get(k, 0) for k, t in total.items()}, shared)
        name = task.headline or ""
        rows.append(
            [
                scores.overall.get(name, math.nan),
                *scores.columns.get(task.column_for_sites or name, ()),
            ]
        )
    return np.array(rows)


def _variances(scores: np.ndarray) -> np.ndarray:
    """Where under two parts give a score, nothing is known, and the variance is the largest."""
    known = np.ma.masked_invalid(scores)
    counts = known.count(axis=0)
    return np.where(counts > 1, (known.var(axis=0) * (counts - 1)).filled(0), 0.25)
