"""Computes a site's row of `sites.csv` for a task whose score is not a share of right images.

Masks are scored by IoU, and defects by AUROC. Such scores come from the task's *tallies*, which are
counts that can be added up. Their variances come from the jackknife: the score is computed again
without each fold of the test groups (patients, slides or scenes). `site_report.py` explains the
kinds of head that a row compares.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedssl.evaluation.features import Features
from fedssl.heads.fitted import Fitted
from fedssl.heads.gate.gate import Gate
from fedssl.heads.site import HeadSite
from fedssl.heads.site_report import (
    Figures,
    HeadWithFeatures,
    SiteReport,
    SiteRowResult,
    as_tensors,
)
from fedssl.heads.sums import Sums, add_up
from fedssl.heads.task import Task
from fedssl.storage.site_table import ADMITTED, GAINS

_MAX_FOLDS = 30
# No score between 0 and 1 has a larger variance.
_LARGEST_VARIANCE = 0.25


class _HeadAtSite(NamedTuple):
    """A head, and a site that has the features of the head's encoder."""

    site: HeadSite
    fitted: Fitted

    def is_same_as(self, other: "_HeadAtSite") -> bool:
        has_same_weight = torch.equal(self.fitted.head.weight, other.fitted.head.weight)
        return self.site is other.site and has_same_weight


class TalliedReport(SiteReport):
    """Scores one client by the overall score that `Task.headline` names, on its own test images."""

    def row(
        self,
        shipped: HeadWithFeatures,
        initial: Features,
        frozen: Fitted | None,
        trained_alone: Callable[[], Features | None],
    ) -> SiteRowResult:
        # Several kinds of head often share an encoder, and fitting on patches is slow.
        fit_alone, client_site = cache(self._fit_alone), cache(self._client_site)
        client, task = client_site(initial), self.site.task
        labelled = client.indices("train", self._settled_terms)
        test = client.images.splits["test"]

        heads = {"federated": shipped, "own": shipped}
        labelled_groups = len(client.images.groups[labelled].unique())
        if task.groups_for_own_head and labelled_groups >= task.groups_for_own_head:
            heads["own"] = fit_alone(shipped.features) or shipped
        if frozen:
            heads["frozen"] = HeadWithFeatures(initial, frozen)
        if len(test) and (untouched := fit_alone(initial)):
            heads["untouched"] = untouched
            if features := trained_alone():
                heads["alone"] = fit_alone(features) or untouched

        def figures_on(indices: Tensor, gate: Gate | None) -> Figures:
            site_for = cache(lambda features: HeadSite(task, client_site(features).images, gate))
            at_sites = {k: _HeadAtSite(site_for(h.features), h.fitted) for k, h in heads.items()}
            return _figures(at_sites, self.terms, indices)

        admitted: Figures = {}
        if gate := self.site.gate:
            test, indices = gate.never_fitted(test), gate.admitted("test", self.terms, 0)
            admitted = {ADMITTED + name: v for name, v in figures_on(indices, gate).items()}
            admitted[ADMITTED + "images"] = [len(indices)]
        figures = figures_on(test, None)
        figures |= {"labels": [len(labelled)], "scored": [len(test), 0]}
        return SiteRowResult(self, shipped, heads["own"].fitted, as_tensors(figures), admitted)


def report_class(task: Task) -> type[SiteReport]:
    """Returns the class that scores a client on this task."""
    return TalliedReport if task.headline else SiteReport


def _figures(heads: Mapping[str, _HeadAtSite], terms: Sums, indices: Tensor) -> Figures:
    """Returns a `SiteRow`'s figures for each kind of head, on these test images.

    Each kind gets its headline score and sample size under `KIND`, and its scores for single
    outputs under `KIND/targets`, `KIND/scores` and `KIND/variances`. Each gain gets its mean, its
    variance, and False for whether other sites share these test images.
    """
    if not len(indices):
        return {}
    shipped = heads["federated"].fitted
    tables: dict[str, np.ndarray] = {}
    for kind, head in heads.items():
        same = next((other for other in tables if heads[other].is_same_as(head)), None)
        tables[kind] = tables[same] if same else _jackknife(head, shipped, terms, indices)

    figures: Figures = {}
    for kind, table in tables.items():
        scores, variances = table[0], _jackknife_variances(table[1:])
        if math.isfinite(headline := scores[0]):
            # sites.csv draws Wilson's interval, so it gets the sample size with this variance.
            folds = len(table) - 1
            size = headline * (1 - headline) / variances[0] if variances[0] > 0 else folds
            figures[kind] = [headline, max(size, 1)]
        scored_outputs = np.flatnonzero(np.isfinite(scores[1:]))
        figures[f"{kind}/targets"] = scored_outputs.astype(float).tolist()
        figures[f"{kind}/scores"] = scores[1 + scored_outputs].tolist()
        figures[f"{kind}/variances"] = variances[1 + scored_outputs].tolist()
    for gain, (kind, *baselines) in GAINS.items():
        baseline = next((name for name in baselines if name in figures), None)
        if kind in figures and baseline:
            differences = (tables[kind] - tables[baseline])[:, :1]
            figures[gain] = [differences[0, 0], _jackknife_variances(differences[1:])[0], False]
    return figures


def _jackknife(head: _HeadAtSite, shipped: Fitted, terms: Sums, indices: Tensor) -> np.ndarray:
    """Returns a (1 + folds) x (1 + outputs) table of the head's scores on these test images.

    The first row is on all images, and each other row lacks one fold of the groups. The first
    column is the headline, and the others are each output's score. All heads are scored as the
    `shipped` one is, so that they agree on what to leave out, such as the background.
    """
    site, fitted = head
    task, groups = site.task, site.images.groups[indices].unique()
    chunks = list(site.chunks("test", terms))

    def tallies(fold_groups: Tensor) -> Iterator[Sums]:
        for chunk in chunks:
            is_in_fold = torch.isin(chunk.indices, indices) & torch.isin(chunk.groups, fold_groups)
            yield task.held_out_tallies(chunk.where(is_in_fold), fitted.decision_tensors)

    fold_count = min(len(groups), _MAX_FOLDS)
    folds = [add_up(tallies(groups[start::fold_count])) for start in range(fold_count)]
    total, headline, rows = add_up(folds), task.headline or "", []
    for left_out in [{}, *folds]:
        scores = task.scores({key: t - left_out.get(key, 0) for key, t in total.items()}, shipped)
        by_output = scores.columns.get(task.column_for_sites or headline, ())
        rows.append([scores.overall.get(headline, math.nan), *by_output])
    return np.array(rows)


def _jackknife_variances(scores: np.ndarray) -> np.ndarray:
    """Returns the variance of each column's score, from its values without each fold.

    A column with fewer than two finite values gets the largest variance that a score can have.
    """
    finite = np.ma.masked_invalid(scores)
    counts = finite.count(axis=0)
    return np.where(counts > 1, (finite.var(axis=0) * (counts - 1)).filled(0), _LARGEST_VARIANCE)
