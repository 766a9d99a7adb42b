"""FedMoCo (arXiv 2109.07504). An approximation: no code of its authors could be checked."""

from dataclasses import replace
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from fedssl.data import DataSpec
from fedssl.evaluation import embed
from fedssl.federation import Average, Client, Message, Round, Site, Update, Weights
from fedssl.losses.numerics import refilled, unit
from fedssl.methods import MoCo
from fedssl.options.limits import Positive, Range, Share

_SAMPLE = 100
# A covariance of few images is singular, and clients that all change nothing still need weights.
_JITTER, _LEAST_WEIGHT = 1e-4, 1e-6


class MetadataMoCo(MoCo):
    """MoCo with non-negative projections, and more negatives that stand for other clients."""

    synthetic: Tensor | None = None

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.queue.abs_()

    def make_projector(self, feature_dim: int) -> nn.Module:
        return nn.Sequential(super().make_projector(feature_dim), nn.ReLU())

    def negatives(self) -> Tensor:
        return self.queue if self.synthetic is None else torch.cat([self.queue, self.synthetic])


class FedMoCo(Average):
    """Clients draw negatives from Gaussians that the others fit to their projections, and count
    by how much training changed the similarities among their images.

    Args:
        warmup: The share of the rounds in which no Gaussians are sent.
        eta: How many negatives are drawn, as a share of the queue.
        power: Of the Box-Cox transform under which projections are taken to be Gaussian.
        adaptive: Whether clients count by that change, or as --algorithm.weighting says.
    """

    needs_single_updates = True
    site_tasks = ("visit", "fit_gaussian")
    default_weighting = "equal"
    needs_method = MetadataMoCo

    def __init__(
        self,
        warmup: Share[float] = 0.25,
        eta: Annotated[float, Range(at_least=0, at_most=10)] = 0.05,
        power: Positive[float] = 0.5,
        adaptive: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.warmup, self.eta, self.power, self.adaptive = warmup, eta, power, adaptive
        self.needs_horizon = warmup > 0

    def run_round(self, round: Round) -> Weights:
        done, total = round.progress
        asked = round.cohort if self.eta and done >= self.warmup * total else []
        fits = round.exchange(asked, lambda _: Message(round.weights), self.fit_gaussian).collect()

        def send(client: Client) -> Message:
            others = [fit for sender, fit in fits.items() if sender != client.id]
            names = ("mean", "covariance") if others else ()
            return Message(round.weights, {n: torch.stack([o[n] for o in others]) for n in names})

        return round.exchange(round.cohort, send, self.visit).mean()

    def fit_gaussian(self, site: Site) -> Update:
        z = unit(embed(site.model.online(), site.images)).clamp(min=0)
        y = (z**self.power - 1) / self.power
        return Update(site.client, extras={"mean": y.mean(dim=0), "covariance": y.T.cov()})

    def download(self, site: Site) -> None:
        model, fits = site.model_as(MetadataMoCo), site.received.extras
        if not fits:
            model.synthetic = None
            return
        others, width = fits["mean"].shape
        covariances = fits["covariance"].cpu() + _JITTER * torch.eye(width)
        roots = torch.linalg.cholesky(covariances.double()).float().to(model.queue.device)
        draws = roots.new_empty(others, int(self.eta * model.queue_size / others), width)
        y = (fits["mean"][:, None] + draws.normal_() @ roots.mT).flatten(0, 1)
        drawn = unit((self.power * y + 1).clamp(min=0) ** (1 / self.power))
        model.synthetic = refilled(model.synthetic, drawn)

    def visit(self, site: Site) -> Update:
        if not self.adaptive:
            return super().visit(site)
        sample = site.some_images(_SAMPLE)
        before = embed(site.model.encoder, sample)
        update = super().visit(site)
        r = representational_similarity(before, embed(site.model.encoder, sample))
        return replace(update, weight=max(1 - r, _LEAST_WEIGHT), extras={"r": torch.tensor(r)})


def representational_similarity(first: Tensor, second: Tensor) -> float:
    """Spearman's correlation between the two sets' pairwise Pearson distances; 1 if undefined."""
    from scipy.stats import rankdata

    rows, columns = torch.triu_indices(len(first), len(first), offset=1)
    pairs = torch.stack([x.cpu().double().corrcoef()[rows, columns] for x in (first, second)])
    ranks = torch.from_numpy(rankdata(pairs, axis=1))
    return ranks.corrcoef()[0, 1].nan_to_num(1).item() if len(rows) > 1 else 1.0
