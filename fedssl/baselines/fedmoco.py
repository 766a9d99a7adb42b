"""FedMoCo (arXiv 2109.07504). This is an approximation, as no code of its authors was at hand."""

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

# The number of images on which a client measures how much training changed its features.
_SAMPLE_SIZE = 100
# Added to a covariance's diagonal, since that of few images is singular.
_JITTER = 1e-4
# Clients that all change nothing still need weights.
_MIN_WEIGHT = 1e-6


class MetadataMoCo(MoCo):
    """The model that `FedMoCo` trains: MoCo with synthetic negatives beside its queue.

    The synthetic negatives are drawn from Gaussians that the other clients have fitted to their
    projections. The projector ends in a ReLU, because the Box-Cox transform needs values that are
    not negative.
    """

    # The M x D synthetic negatives. `FedMoCo.download` draws them before a client trains.
    synthetic: Tensor | None = None

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.queue.abs_()

    def make_projector(self, feature_dim: int) -> nn.Module:
        return nn.Sequential(super().make_projector(feature_dim), nn.ReLU())

    def negatives(self) -> Tensor:
        return self.queue if self.synthetic is None else torch.cat([self.queue, self.synthetic])


class FedMoCo(Average):
    """Federated MoCo with metadata transfer and self-adaptive aggregation (arXiv 2109.07504).

    Before training, each client fits a Gaussian to its projections and sends the mean and the
    covariance. The other clients draw negatives from it. In the average, a client counts by how
    much its training changed the similarities among its images.

    Args:
        warmup: The share of the rounds in which no Gaussians are sent.
        eta: How many negatives are drawn, as a share of the queue.
        power: The exponent of the Box-Cox transform under which projections count as Gaussian.
        adaptive: Whether clients count by that change, or as --algorithm.weighting says.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import FedMoCo, MetadataMoCo
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = MetadataMoCo(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, algorithm=FedMoCo())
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
        """After the warm-up, first collects each client's Gaussian, and sends each the others'."""
        done, total = round.progress
        shares_gaussians = self.eta > 0 and done >= self.warmup * total
        asked = round.cohort if shares_gaussians else []
        replies = round.exchange(asked, lambda _: Message(round.weights), self.fit_gaussian)
        gaussians = replies.collect()

        def send(client: Client) -> Message:
            others = [gaussian for sender, gaussian in gaussians.items() if sender != client]
            if not others:
                return Message(round.weights)
            extras = {
                name: torch.stack([gaussian[name] for gaussian in others])
                for name in ("mean", "covariance")
            }
            return Message(round.weights, extras)

        return round.exchange(round.cohort, send, self.visit).mean()

    def fit_gaussian(self, site: Site) -> Update:
        """Runs at a client, and reports the mean and covariance of its Box-Cox projections."""
        projections = unit(embed(site.model.online(), site.images)).clamp(min=0)
        transformed = (projections**self.power - 1) / self.power
        return Update(
            site.client, extras={"mean": transformed.mean(dim=0), "covariance": transformed.T.cov()}
        )

    def download(self, site: Site) -> None:
        """Draws equally many negatives from each other client's Gaussian."""
        model, gaussians = site.model_as(MetadataMoCo), site.received.extras
        if not gaussians:
            model.synthetic = None
            return
        other_clients, width = gaussians["mean"].shape
        covariances = gaussians["covariance"].cpu() + _JITTER * torch.eye(width)
        factors = torch.linalg.cholesky(covariances.double()).float().to(model.queue.device)
        draws_each = int(self.eta * model.queue_size / other_clients)
        noise = factors.new_empty(other_clients, draws_each, width).normal_()
        transformed = (gaussians["mean"][:, None] + noise @ factors.mT).flatten(0, 1)
        negatives = unit((self.power * transformed + 1).clamp(min=0) ** (1 / self.power))
        model.synthetic = refilled(model.synthetic, negatives)

    def visit(self, site: Site) -> Update:
        """Trains at one client, and returns its update.

        With `adaptive`, the update's weight in the average is 1 - r, where r is the
        `representational_similarity` of some images' features before and after training. The update
        also reports r, as `extras["r"]`.
        """
        if not self.adaptive:
            return super().visit(site)
        sample = site.some_images(_SAMPLE_SIZE)
        features_before = embed(site.model.encoder, sample)
        update = super().visit(site)
        similarity = representational_similarity(features_before, embed(site.model.encoder, sample))
        return replace(
            update, weight=max(1 - similarity, _MIN_WEIGHT), extras={"r": torch.tensor(similarity)}
        )


def representational_similarity(first: Tensor, second: Tensor) -> float:
    """Returns how alike two sets of N x D features of the same images are, from -1 to 1.

    Within each set, it takes the Pearson correlation of every pair of images. The result is
    Spearman's correlation between the two lists, or 1 where that is undefined.
    """
    from scipy.stats import rankdata

    rows, columns = torch.triu_indices(len(first), len(first), offset=1)
    pairs = [features.cpu().double().corrcoef()[rows, columns] for features in (first, second)]
    ranks = torch.from_numpy(rankdata(torch.stack(pairs), axis=1))
    return ranks.corrcoef()[0, 1].nan_to_num(1).item() if len(rows) > 1 else 1.0
