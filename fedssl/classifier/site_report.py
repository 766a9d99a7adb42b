"""What the classifier is worth to one site. All of it is computed there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedssl.classifier.fitted import Fitted
from fedssl.classifier.own_head import own_head
from fedssl.classifier.panel import fit_for
from fedssl.classifier.ridge import Head, Sums
from fedssl.classifier.scoring import scores_of
from fedssl.classifier.site_half import SiteHalf, Use
from fedssl.classifier.sums import Answerer
from fedssl.classifier.targets import TargetAnswerer
from fedssl.evaluation.fairness import ClientTest
from fedssl.evaluation.features import Features
from fedssl.exchange.query import Query
from fedssl.federation import Client, Federation, Message, Site, Update, nest, unnest
from fedssl.federation.solo import train_alone
from fedssl.runtime.schedules import Progress
from fedssl.storage.site_table import GAINS

# The two questions for a site's row, with training alone and without, and that for their sum.
ALONE, UNTOUCHED, TOTALS = "alone", "untouched", "totals"


@dataclass(frozen=True)
class SiteResult:
    """What a site ends with.

    Attributes:
        half: With the features of the classifier that is shipped.
        given: That classifier's tensors under `shipped/`, and the terms of its fit.
        own: The site's own head, or the shared one if that is no worse.
    """

    client: Client
    half: SiteHalf
    given: Sums
    own: Head
    figures: Sums


def row_message(shipped: Fitted, frozen: Fitted | None, terms: Sums) -> Sums:
    """`frozen` is the head of the encoder that the run began with, if that was trained."""
    given = nest("shipped", shipped.more | shipped.deciding) | nest("held_out", shipped.held_out)
    given |= nest("frozen", frozen.deciding) if frozen else {}
    return terms | given | {"is_frozen": torch.tensor(shipped is frozen)}


@dataclass
class SiteReport:
    """Its question is given the run's first weights, and a `row_message`.

    Attributes:
        keep: Stores what stays at the site.
        untouched: The features of the encoder that the run began with, if some are known.
    """

    half: SiteHalf
    keep: Callable[[SiteResult], object]
    untouched: Features | None = None

    def row(self, name: str, at: Progress) -> Query:
        answer = partial(self._row, at if name == ALONE else None)
        return Query(name, "classifier", answer, is_summed=False)

    def _row(self, alone: Progress | None, asked: Site) -> Update:
        client, message = asked.client, asked.received
        run, given = self.half.run, message.extras
        assert isinstance(run, Federation)
        member, first = client.id - run.assignment.first, self._first(run, message)
        use = self.half.use_of(client.id, given)
        half = first if given["is_frozen"] else self.half
        shipped = _fitted(unnest("shipped", given))
        heads = {"federated": (half, shipped), "untouched": (first, _alone(first, member, use))}
        if frozen := unnest("frozen", given):
            heads["frozen"] = first, _fitted(frozen)
        own, site = shipped.head, half.answerer([member], use, alone=True)
        held_out = unnest("held_out", given)
        if isinstance(site, Answerer) and held_out and not shipped.lean.any():
            own = own_head(site, own, held_out) or own
        heads["own"] = half, replace(shipped, head=own)
        if not run.method.adapter.trains:  # a site that is alone then has the untouched encoder
            heads["alone"] = heads["untouched"]
        elif alone and heads["untouched"][1]:
            encoder = train_alone(run, client, message.weights, alone).encoder
            trained = SiteHalf(run, Features(encoder, run.data), half.choices)
            heads["alone"] = trained, _alone(trained, member, use)
        labels = sum(map(len, half.rows([member], use._replace(is_open=())).values()))
        figures: dict[str, list[float]] = {"labels": [labels]}
        if half.choices.is_allowed:
            scored = {kind: (h.features, fitted) for kind, (h, fitted) in heads.items() if fitted}
            figures |= _figures(run, member, scored)
        sums = {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}
        self.keep(SiteResult(client, half, given, own, sums))
        return Update(client.id, extras=sums)

    def _first(self, run: Federation, message: Message) -> SiteHalf:
        if not run.method.adapter.trains:
            return self.half
        if not self.untouched:
            encoder = run.model_with(message.weights).encoder
            self.untouched = Features(encoder, run.data, is_kept=True)
        return SiteHalf(run, self.untouched, self.half.choices)


def _fitted(tensors: Sums) -> Fitted:
    return Fitted(Head(tensors["weight"], tensors["bias"]), more={"lean": tensors["lean"]})


def _alone(half: SiteHalf, member: int, use: Use) -> Fitted | None:
    """The head that the site can fit without the others."""
    site = half.answerer([member], use._replace(is_open=()), alone=True)
    choices = replace(half.choices, steps=0, sensitivity=None)
    return fit_for(half.run.data, site.answer, choices, is_whole=False, hides=False)


def _figures(
    run: Federation, member: int, heads: dict[str, tuple[Features, Fitted]]
) -> dict[str, list[float]]:
    """Each kind's score and the images that it is as sure as, and each gain with its variance."""
    figures: dict[str, list[float]] = {}
    test, right = ClientTest.of(member, run.data, run.assignment), {}
    for kind, (features, fitted) in heads.items() if len(test.rows) else ():
        found, truths = features.labelled("test", torch.from_numpy(test.rows))
        decisive, truths = fitted.head(found.cpu()) + fitted.lean, truths.cpu()
        if run.data.targets and kind != "own":
            figures[f"{kind}/targets"] = _by_target(run, found, truths, fitted)
        if not np.isnan(each := _rightness(run, decisive, truths)).all():
            right[kind] = np.where(np.isnan(each), np.nanmean(each), each)
            figures[kind] = list(test.score(right[kind]) or ())
    for gain, (better, *others) in GAINS.items():
        if better in right and (other := next((k for k in others if k in right), None)):
            mean, images = test.score(differences := right[better] - right[other]) or (0, 1)
            squares = np.average((differences - mean) ** 2, weights=test.weights)
            # As if one more image had differed, or a few that all agree would look certain.
            figures[gain] = [mean, (squares + 1 / images) / images, test.is_shared]
    return figures


def _rightness(run: Federation, decisive: Tensor, truths: Tensor) -> np.ndarray:
    """For each image. With findings, it is the share of them that is right."""
    if not run.data.targets:
        return (decisive.argmax(dim=1) == truths).double().numpy()
    is_left_out = truths.isnan() | torch.tensor([target.is_number for target in run.data.targets])
    is_right = ((decisive > 0) == truths).double()
    return is_right.masked_fill(is_left_out, torch.nan).nanmean(1).numpy()


def _by_target(run: Federation, features: Tensor, truths: Tensor, fitted: Fitted) -> list[float]:
    splits = dict.fromkeys(("train", "test"), (features, truths))
    tallies = unnest("test", TargetAnswerer(splits, run.data.targets).scores(fitted.deciding))
    columns = scores_of(tallies, fitted, run.data).columns
    kinds = ["mean_error" if target.is_number else "auroc" for target in run.data.targets]
    return [columns[kind][place] for place, kind in enumerate(kinds)]
