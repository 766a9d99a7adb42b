"""The options of a private run."""

from dataclasses import dataclass
from typing import Annotated

from fedssl.errors import UsageError
from fedssl.exchange.privacy.accounting import Accountant, least_epsilon
from fedssl.options.limits import NonNegative, Range, Seed, Share, check_fields
from fedssl.options.marks import NEVER_SENT, Cancels, Needs

_NEEDS_NOISE = Needs("privacy.epsilon") | Needs("privacy.noise_multiplier", other_than=(None,))
_NEEDS_ADAPTIVE_CLIP = Needs("privacy.adaptive")


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Differential privacy for each client's whole data. Give noise_multiplier or epsilon.

    Each update is clipped to a largest Euclidean norm, and Gaussian noise is added to the sum of
    the updates (DP-FedAvg, arXiv 1710.06963). The clip can adapt, as in arXiv 1905.03871.

    Args:
        noise_multiplier: The standard deviation of the noise on the sum of updates, as a multiple
            of the clip.
        epsilon: The budget of the whole run, to which the noise is then calibrated.
        clip: The largest norm that a client's update may have; its first value, if it adapts.
        delta: The delta of the guarantee; keep it well below 1 / clients.
        accountant: prv is tighter than rdp, but takes up to seconds a round.
        adaptive: Whether the clip follows a quantile of the updates' norms.
        quantile: The share of updates that an adaptive clip tries to leave unclipped.
        clip_lr: How fast an adaptive clip moves, in its logarithm.
        count_noise: The standard deviation of the noise on the count of unclipped updates. By
            default a twentieth of the clients a round.
        statistics_share: The part of each round's budget that goes to the sum for cohort_mean,
            where the method has one, as with --method.user_vectors moments.
        seed: Fixes the sampling and the noise, for tests. Whoever knows it can remove the noise.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, privacy=fedssl.Privacy(epsilon=8)
        ... )
    """

    noise_multiplier: Annotated[
        float | None, Range(at_least=0, at_most=1e6), Cancels("privacy.epsilon")
    ] = None
    epsilon: Annotated[
        float | None, Range(above=0, at_most=1e4), Cancels("privacy.noise_multiplier")
    ] = None
    clip: Annotated[float, Range(at_least=1e-30, at_most=1e30), _NEEDS_NOISE] = 1.0
    delta: Annotated[float, Range(above=0, below=1), _NEEDS_NOISE] = 1e-5
    accountant: Annotated[Accountant, _NEEDS_NOISE] = "rdp"
    adaptive: Annotated[bool, _NEEDS_NOISE] = False
    quantile: Annotated[Share[float], _NEEDS_ADAPTIVE_CLIP] = 0.5
    clip_lr: Annotated[float, Range(at_least=0, at_most=100), _NEEDS_ADAPTIVE_CLIP] = 0.2
    count_noise: Annotated[NonNegative[float | None], _NEEDS_ADAPTIVE_CLIP] = None
    statistics_share: Annotated[float, Range(above=0, below=1), _NEEDS_NOISE] = 0.1
    seed: Annotated[Seed[int | None], _NEEDS_NOISE, NEVER_SENT] = None

    def __post_init__(self) -> None:
        if (self.noise_multiplier is None) == (self.epsilon is None):
            raise UsageError(
                "privacy needs one of --privacy.noise_multiplier and --privacy.epsilon: give "
                "exactly one, or drop the other --privacy flags"
            )
        check_fields(self, "privacy.")
        if 0 < (self.noise_multiplier or 0) < 1e-6:
            raise UsageError(
                f"--privacy.noise_multiplier {self.noise_multiplier} is too small to account for: "
                "give at least 1e-6, or 0 for no noise"
            )
        if self.epsilon and self.epsilon <= (least := least_epsilon(self.delta, self.accountant)):
            raise UsageError(
                f"no noise reaches --privacy.epsilon {self.epsilon}, as the accountant never "
                f"reports less than {least:.3g}: raise it or --privacy.delta"
            )
