"""Differentially private rounds, as in DP-FedAvg (arXiv 1710.06963).

The clip, which is the largest norm that an update may have, can adapt as in arXiv 1905.03871.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedssl.errors import UsageError
from fedssl.exchange.privacy.accounting import epsilon_spent, noise_for
from fedssl.exchange.privacy.settings import Privacy
from fedssl.exchange.query import Query
from fedssl.exchange.steps.base import ServerSide, UpdateStep
from fedssl.exchange.steps.clipping import Bounding, Clipping
from fedssl.exchange.steps.noise import Noise
from fedssl.exchange.steps.secure_sum import SecureSum, fewest_in_sum
from fedssl.exchange.steps.site_noise import SiteNoise
from fedssl.exchange.steps.sums import WeightedMean


@dataclass(eq=False)
class Account:
    """Keeps a run within its privacy budget: it draws each cohort, and clips and noises each sum.

    A noise multiplier z is the standard deviation of the noise on a sum, divided by the largest
    norm that one client's part of it can have. Several Gaussian sums over the same cohort cost as
    much as a single one whose 1 / z² is the sum of theirs. So the cohort's statistics and an
    adaptive clip's count each take a part of the round's 1 / z², and the update gets the rest. Any
    other query is refused.

    Attributes:
        privacy: The options.
        cohort_size: How many clients a round expects.
        clients: How many clients there are in all.
        trained: The names of the tensors that an update may change.
        algorithm: The algorithm's name, for refusing one that asks for more.
        has_statistics: Whether a sum for `cohort_mean` comes before each update.
        is_cohort_public: Whether others can see who is asked, as over a network. Random sampling
            then hides nobody, so the clients take turns, and each pays for its own visits.
        spent_before: How many rounds had been paid for when this process began.
    """

    privacy: Privacy
    cohort_size: int
    clients: int
    trained: Sequence[str]
    algorithm: str
    has_statistics: bool
    is_cohort_public: bool
    spent_before: int = 0

    def __post_init__(self) -> None:
        if self.is_cohort_public:
            # The sites draw the noise, and no server may be able to remove it.
            self.privacy = replace(self.privacy, seed=None)
        privacy, self.sampling_rate = self.privacy, self.cohort_size / self.clients
        self.count_noise = (
            self.cohort_size / 20 if privacy.count_noise is None else privacy.count_noise
        )
        self.statistics_share = privacy.statistics_share * self.has_statistics
        self._cohort: list[int] = []
        self._is_update_due = self._are_statistics_due = False

    # In a round.

    def sample(self, round: ServerSide) -> list[int]:
        """Returns the indices of the round's cohort, and sets `round.secret` for its noise.

        Each client joins independently (Poisson sampling), unless the cohort is public. Each round
        has a new secret, so there is none to store.
        """
        seed = self.privacy.seed
        secret = round.ranks.gather(secrets.randbits(128))[0] if seed is None else seed
        round.secret = secret_stream(secret, round.progress.done)
        joins = round.secret.random(self.clients) < self.sampling_rate
        self._cohort = joins.nonzero()[0].tolist()
        if self.is_cohort_public:
            first = round.progress.done * self.cohort_size
            self._cohort = sorted((first + k) % self.clients for k in range(self.cohort_size))
        self._is_update_due, self._are_statistics_due = True, self.statistics_share > 0
        return self._cohort

    def admit(self, query: Query, clients: list[int]) -> None:
        """Refuses any query but the round's statistics and its update, for exactly its cohort.

        Each may come once, and the statistics only before the update.
        """
        is_due = self._is_update_due if query.is_update else self._are_statistics_due
        if not is_due or clients != self._cohort:
            raise self.refusal("it does not ask the round's cohort exactly once")
        self._are_statistics_due = False
        self._is_update_due = not query.is_update

    def close_round(self) -> None:
        """Refuses an algorithm that has ended the round without asking for its update."""
        if self._is_update_due:
            raise self.refusal("it does not ask the round's cohort exactly once")

    def open_round(self, round: ServerSide) -> bool:
        """Logs the epsilon spent up to and including this round, and returns whether to train.

        It returns False for a round that was already charged to the budget before a resume, since
        training it again with new noise would spend the budget twice.
        """
        round.log("privacy/epsilon", self.epsilon(round.progress.done + 1, round.progress.total))
        return round.progress.done >= self.spent_before

    def is_noised_at_sites(self, masks: SecureSum | None) -> bool:
        """Returns whether the sites add the noise, and not the server.

        They do in a deployment, and under secure aggregation if every client is in every round.
        Where the cohort is a secret sample, the amount of their noise would reveal its size.
        `masks` is the step of secure aggregation, or None without it.
        """
        has_noise = self.privacy.noise_multiplier != 0
        return has_noise and (
            self.is_cohort_public or (masks is not None and self.sampling_rate == 1)
        )

    def min_sites_in_sum(self, masks: SecureSum | None) -> int:
        """Returns the fewest sites that can be in a sum that the server sees.

        `masks` is the step of secure aggregation. Without it, the server sees single sites.
        """
        return fewest_in_sum(self.cohort_size, masks.threshold) if masks else 1

    def steps(self, query: Query, masks: SecureSum | None) -> list[UpdateStep]:
        """Returns the steps that bound each answer, add the noise, and take the mean."""
        privacy, at_sites = self.privacy, self.is_noised_at_sites(masks)
        limit: UpdateStep
        if query.is_update:
            limit = Clipping(
                self.trained,
                self.algorithm,
                first_clip=privacy.clip,
                quantile=privacy.quantile if privacy.adaptive else None,
                lr=privacy.clip_lr,
                count_noise=0 if at_sites else self.count_noise,
            )
            multiplier, bound = self.update_multiplier, None
        else:
            assert query.bound is not None
            limit, multiplier, bound = (
                Bounding(query.bound),
                self.statistics_multiplier,
                query.bound,
            )

        def noise_std(round: ServerSide) -> float:
            return multiplier(round.progress.total) * (bound or float(round.state["clip"]))

        noise: UpdateStep = Noise(noise_std, self.cohort_size)
        if at_sites:
            noise = SiteNoise(
                multiplier,
                bound,
                self.cohort_size,
                # One site of the sum knows its own share, so the others' must make up the whole.
                noise_shares=max(self.min_sites_in_sum(masks) - 1, 1),
                bits=masks.bits if masks and query.is_update else 32,
                vote_noise=self.count_noise,
                secret=partial(self._secret_of_site, query),
            )
        return [limit, noise, WeightedMean()]

    def _secret_of_site(self, query: Query, done: int, client_index: int) -> np.random.Generator:
        """Returns the generator of a site's noise: a new secret, unless a seed is set for tests."""
        if self.privacy.seed is None:
            return secret_stream()
        purpose = 1 + query.is_update + 2 * client_index
        return secret_stream(self.privacy.seed | purpose << 64, done)

    def refusal(self, reason: str) -> UsageError:
        """Returns the error for an algorithm that privacy cannot cover for this reason."""
        return UsageError(
            f"--privacy cannot cover --algorithm {self.algorithm}, as {reason}: use Average or "
            "FedProx"
        )

    # Over the run.

    def noise_multiplier(self, rounds: int) -> float:
        """Returns a round's noise multiplier: as given, or calibrated to epsilon over `rounds`."""
        privacy = self.privacy
        if privacy.epsilon is None:
            return privacy.noise_multiplier or 0.0
        return noise_for(
            privacy.epsilon, *self._sampling(rounds), privacy.delta, privacy.accountant
        )

    def epsilon(self, done: int, rounds: int) -> float:
        """Returns the epsilon that is spent after `done` rounds of a run of `rounds`."""
        noise, privacy = self.noise_multiplier(rounds), self.privacy
        return epsilon_spent(noise, *self._sampling(done), privacy.delta, privacy.accountant)

    def statistics_multiplier(self, rounds: int) -> float:
        """Returns the noise multiplier for the sum of the cohort's statistics."""
        return self.noise_multiplier(rounds) / self.statistics_share**0.5

    def update_multiplier(self, rounds: int) -> float:
        """Returns the noise multiplier for the sum of the updates, in a run of `rounds` rounds.

        It is larger than the whole round's if the cohort's statistics or an adaptive clip's count
        use a part of the round's budget.
        """
        noise = self.noise_multiplier(rounds) / (1 - self.statistics_share) ** 0.5
        if not self.privacy.adaptive or noise == 0:
            return noise
        if noise >= 2 * self.count_noise:
            raise UsageError(
                f"--privacy.adaptive at noise multiplier {noise:.3g} would spend all on its count: "
                f"set --privacy.count_noise above {noise / 2:.3g}, or raise --clients_per_round"
            )
        return (noise**-2 - (2 * self.count_noise) ** -2) ** -0.5

    def check_budget(self, rounds: int) -> None:
        """Refuses, before training, a budget that cannot be met or counted."""
        self.update_multiplier(rounds)
        self.epsilon(rounds, rounds)

    def _sampling(self, rounds: int) -> tuple[float, int]:
        """Returns a client's chance of being in a sum, and the number of sums that it may be in."""
        if self.is_cohort_public:
            return 1.0, math.ceil(rounds * self.cohort_size / self.clients)
        return self.sampling_rate, rounds


def secret_stream(key: int | None = None, round: int = 0) -> np.random.Generator:
    """Returns a generator whose draws cannot be predicted: AES in counter mode.

    NumPy's own generators can be predicted from their output. Without a `key`, a new secret one is
    drawn.
    """
    from randomgen import AESCounter

    key = secrets.randbits(128) if key is None else key
    return np.random.Generator(AESCounter(key=key, counter=round << 64))
