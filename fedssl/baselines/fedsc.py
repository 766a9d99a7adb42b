"""FedSC (arXiv 2405.03949), as in the authors' code."""

from typing import Annotated, Any, cast

import torch
from torch import Tensor

from fedssl.data import DataSpec
from fedssl.errors import UsageError
from fedssl.exchange.privacy.account import secret_stream
from fedssl.exchange.privacy.accounting import epsilon_spent
from fedssl.exchange.steps.noise import normal
from fedssl.federation import Average, Client, FederationView, Message, Round, Site, Update, Weights
from fedssl.losses.spectral import into_ball
from fedssl.methods import SpectralCL
from fedssl.methods.memory import check_memory
from fedssl.options.limits import NonNegative, Range, Share, check_choice
from fedssl.runtime.devices import to_device
from fedssl.runtime.schedules import interpolate

_MAX_SERVER_GIB = 4
_DELTA = 1e-5


class SharedSpectral(SpectralCL):
    """-2 mean(z1 . z2) + alpha tr(R R) + 2 (1 - alpha) tr(R R'), where R is the mean of z z^T
    and R' that of the other clients. Without them, alpha is 1.

    Args:
        mu: Projections are drawn into a ball of this squared radius.
        gradient_clip: The longest that a step's gradient may be.
    """

    default_projection_dim = 512
    others: Tensor
    alpha: Tensor

    def __init__(self, mu: float = 4.0, gradient_clip: float | None = 3.0, **kwargs: Any) -> None:
        super().__init__(mu=mu, gradient_clip=gradient_clip, **kwargs)
        check_memory("method.projection_dim", 4 * self.projection_dim**2)
        check_choice("method.statistics", self.statistics, ["client"])

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        width = self.projection_dim
        self.register_buffer("others", torch.zeros(width, width), persistent=False)
        self.register_buffer("alpha", torch.ones(()), persistent=False)

    def correlation(self, projections: Tensor) -> Tensor:
        z = into_ball(projections, self.mu)
        return z.T @ z / len(z)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        own = self.correlation(torch.cat([z1, z2]))
        attraction = (into_ball(z1, self.mu) * into_ball(z2, self.mu)).sum(dim=1).mean()
        repulsion = (own * (self.alpha * own + 2 * (1 - self.alpha) * self.others)).sum()
        return repulsion - 2 * attraction


class FedSC(Average):
    """Clients first report R under the global model, then train against the others' mean.

    Args:
        alpha: The weight of a client's own R in the first round.
        final_alpha: Where it has fallen to, linearly, in the last.
        passes: How many fits' worth of batches R is measured on.
        noise: The standard deviation of Gaussian noise on each entry of a reported R. What the
            reports have then told of a client is logged as `privacy/correlation_epsilon`.
    """

    needs_single_updates = True
    site_tasks = ("visit", "report")
    default_weighting = "equal"
    needs_method = SharedSpectral

    def __init__(
        self,
        alpha: Share[float] = 1.0,
        final_alpha: Share[float] = 0.2,
        passes: Annotated[int, Range(at_least=1, at_most=1000)] = 5,
        noise: NonNegative[float] = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.alphas, self.passes, self.noise = (alpha, final_alpha), passes, noise
        self.needs_horizon = alpha != final_alpha

    def run_round(self, round: Round) -> Weights:
        state, asked = round.state, round.cohort if round.state else round.clients
        if not state:
            width, zeros = round.method.projection_dim, round.method.get_buffer("others").new_zeros
            state |= {"R": zeros(len(asked), width, width), "weights": zeros(len(asked))}
        for update in round.exchange(asked, lambda _: Message(round.weights), self.report):
            state["R"][update.client] = update.extras["R"]
            state["weights"][update.client].fill_(update.weight)
        if self.noise:
            # Two such matrices are positive, and so at most sqrt(2) mu apart.
            multiplier = self.noise / (2**0.5 * cast(float, round.method.mu))
            spent = epsilon_spent(multiplier, 1.0, round.progress.done + 1, _DELTA)
            round.log("privacy/correlation_epsilon", spent)
        return super().run_round(round)

    @torch.no_grad()
    def report(self, site: Site) -> Update:
        model = site.model_as(SharedSpectral).train()
        views = (batch.views for _ in range(self.passes) for batch in site.fresh_batches())
        own = model.correlation(torch.cat([model.projector(model(v.flatten(0, 1))) for v in views]))
        if self.noise:  # not from the run's seed, which the server knows
            own += self.noise * to_device(normal(secret_stream(), own.shape), own.device)
        return Update(site.client, weight=self.weigh(site.client), extras={"R": own})

    def send(self, round: Round, client: Client) -> Message:
        weights = round.state["weights"].clone()
        weights[client.id].zero_()
        others = torch.tensordot(weights, round.state["R"], dims=1) / weights.sum().clamp(min=1)
        alpha = others.new_full((), interpolate("linear", round.progress, *self.alphas))
        return Message(round.weights, {"others": others, "alpha": alpha.where(weights.any(), 1)})

    def download(self, site: Site) -> None:
        model, extras = site.model_as(SharedSpectral), site.received.extras
        model.others.copy_(extras["others"])
        model.alpha.copy_(extras["alpha"])

    def check(self, federation: FederationView) -> None:
        super().check(federation)
        gib = len(federation.clients) * federation.method.get_buffer("others").nbytes / 2**30
        if gib > _MAX_SERVER_GIB:
            raise UsageError(
                f"--algorithm FedSC would keep {gib:.0f} GiB of matrices, over the limit of "
                f"{_MAX_SERVER_GIB}: lower --method.projection_dim or --partition.clients"
            )
