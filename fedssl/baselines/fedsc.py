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
# The delta at which the epsilon of the noised matrices is reported.
_DELTA = 1e-5


class SharedSpectral(SpectralCL):
    """The method of `FedSC`: the spectral contrastive loss, with the other clients' correlations.

    With R the D x D mean of z z^T over the batch's projections, and R' that of the other clients,
    the loss is -2 mean(z1 . z2) + alpha tr(R R) + 2 (1 - alpha) tr(R R'). `FedSC` sets R' and alpha
    in the buffers `others` and `alpha`. Without it, alpha is 1.

    Args:
        mu: Projections are drawn into a ball of this squared radius.
        gradient_clip: The largest norm that a step's gradient may have.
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
        """Returns R, the D x D mean of z z^T over N x D projections, each drawn into the ball."""
        z = into_ball(projections, self.mu)
        return z.T @ z / len(z)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        own = self.correlation(torch.cat([z1, z2]))
        attraction = (into_ball(z1, self.mu) * into_ball(z2, self.mu)).sum(dim=1).mean()
        repulsion = (own * (self.alpha * own + 2 * (1 - self.alpha) * self.others)).sum()
        return repulsion - 2 * attraction


class FedSC(Average):
    """Federated spectral contrastive learning with shared correlations (arXiv 2405.03949).

    In each round the clients first report R, the correlation matrix of their projections under the
    global model. The server keeps each client's latest R. Each client then trains against the mean
    of the others', which stands for their images as negatives.

    Args:
        alpha: The weight of a client's own R in the first round.
        final_alpha: That weight in the last round, to which it moves linearly.
        passes: R is measured on as many batches as this many local fits take.
        noise: The standard deviation of Gaussian noise on each entry of a reported R. The privacy
            that a client's reports have spent is then logged as `privacy/correlation_epsilon`.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import FedSC, SharedSpectral
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = SharedSpectral(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, algorithm=FedSC())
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
        """Collects the clients' matrices R, and then plays an ordinary round."""
        state = round.state
        asked = round.cohort if state else round.clients  # the first round needs everyone's R
        if not state:
            width, zeros = round.method.projection_dim, round.method.get_buffer("others").new_zeros
            state |= {"R": zeros(len(asked), width, width), "weights": zeros(len(asked))}
        for update in round.exchange(asked, lambda _: Message(round.weights), self.report):
            state["R"][update.client] = update.extras["R"]
            state["weights"][update.client].fill_(update.weight)
        if self.noise:
            # Two such matrices are positive semi-definite, and so at most sqrt(2) mu apart.
            multiplier = self.noise / (2**0.5 * cast(float, round.method.mu))
            spent = epsilon_spent(multiplier, 1.0, round.progress.done + 1, _DELTA)
            round.log("privacy/correlation_epsilon", spent)
        return super().run_round(round)

    @torch.no_grad()
    def report(self, site: Site) -> Update:
        """Runs at a client, and reports its R under the global model."""
        model = site.model_as(SharedSpectral).train()
        batches = (batch for _ in range(self.passes) for batch in site.fresh_batches())
        projections = [model.projector(model(batch.views.flatten(0, 1))) for batch in batches]
        correlation = model.correlation(torch.cat(projections))
        if self.noise:  # not from the run's seed, which the server knows
            correlation += self.noise * to_device(
                normal(secret_stream(), correlation.shape), correlation.device
            )
        return Update(site.client, weight=self.weigh(site.client), extras={"R": correlation})

    def send(self, round: Round, client: Client) -> Message:
        """Sends the weights, the mean R of all other clients, and alpha: 1 if there are none."""
        client_weights = round.state["weights"].clone()
        client_weights[client].zero_()
        others = torch.tensordot(
            client_weights, round.state["R"], dims=1
        ) / client_weights.sum().clamp(min=1)
        alpha = others.new_full((), interpolate("linear", round.progress, *self.alphas))
        return Message(
            round.weights, {"others": others, "alpha": alpha.where(client_weights.any(), 1)}
        )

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
