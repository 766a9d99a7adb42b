"""DP-FedAvg (arXiv 1710.06963), with the adaptive clip of arXiv 1905.03871."""

import secrets

import numpy as np

from fedssl.errors import UsageError
from fedssl.federation.algorithms import Average, FederationView
from fedssl.federation.privacy.accounting import epsilon_spent, noise_for
from fedssl.federation.privacy.settings import Privacy
from fedssl.federation.round import Round
from fedssl.federation.site import Task
from fedssl.federation.update_steps import Clipping, Noise, UpdateStep, WeightedMean
from fedssl.federation.weights import Weights, split_weights, trained_parameters
from fedssl.methods import Method
from fedssl.methods.momentum import MomentumMethod


class Private(Average):
    """Runs an algorithm on a secret cohort, and shows it only a noised sum of clipped updates."""

    def __init__(self, inner: Average, privacy: Privacy, cohort: int, clients: int) -> None:
        super().__init__(weighting="equal")
        self.inner, self.privacy, self.cohort, self.rate = inner, privacy, cohort, cohort / clients
        self.keeps_state, self.keeps_weights = inner.keeps_state, inner.keeps_weights
        self.needs_horizon = inner.needs_horizon or privacy.epsilon is not None
        self.count_noise = cohort / 20 if privacy.count_noise is None else privacy.count_noise

    def update_steps(self, method: Method) -> list[UpdateStep]:
        privacy, names = self.privacy, list(trained_parameters(method))
        adapting = privacy.quantile if privacy.adaptive else None, privacy.clip_lr, self.count_noise
        clipping = Clipping(names, type(self.inner).__name__, privacy.clip, *adapting)
        own = [s for s in self.inner.update_steps(method) if not isinstance(s, WeightedMean)]
        return [*own, clipping, Noise(self.update_noise, self.cohort), WeightedMean(equal=True)]

    def run_round(self, round: Round) -> Weights:
        # Each round has a new secret, so there is none to store. torch's seeds are too short.
        seed = self.privacy.seed
        secret = round.ranks.gather(secrets.randbits(128))[0] if seed is None else seed
        round.secret = _keyed(secret, round.progress.done)
        joined = (round.secret.random(len(round.clients)) < self.rate).nonzero()[0].tolist()
        round.cohort = [round.clients[client] for client in joined]
        delta = self.inner.run_round(round)
        if round.asked != [joined]:
            raise UsageError(self._refusal("it does not ask the round's cohort exactly once"))
        round.log("privacy/epsilon", self.epsilon(round.progress.done + 1, round.progress.total))
        return delta

    def task_named(self, name: str) -> Task | None:
        return self.inner.task_named(name)

    def client_methods(self, method: Method) -> list[Method]:
        return self.inner.client_methods(method)

    def scored_models(self, federation: FederationView) -> dict[str, Method]:
        return self.inner.scored_models(federation)

    def noise_multiplier(self, rounds: int) -> float:
        privacy = self.privacy
        if privacy.epsilon is None:
            return privacy.noise_multiplier or 0.0
        return noise_for(privacy.epsilon, self.rate, rounds, privacy.delta, privacy.accountant)

    def epsilon(self, done: int, rounds: int) -> float:
        noise, privacy = self.noise_multiplier(rounds), self.privacy
        return epsilon_spent(noise, self.rate, done, privacy.delta, privacy.accountant)

    def update_noise(self, rounds: int) -> float:
        """The multiplier on the update: more than is accounted, to pay for an adaptive clip."""
        noise = self.noise_multiplier(rounds)
        if not self.privacy.adaptive or noise == 0:
            return noise
        if noise >= 2 * self.count_noise:
            raise UsageError(
                f"--privacy.adaptive at noise multiplier {noise:.3g} would spend all on its count: "
                f"set --privacy.count_noise above {noise / 2:.3g}, or raise --clients_per_round"
            )
        return (noise**-2 - (2 * self.count_noise) ** -2) ** -0.5

    def check_budget(self, rounds: int) -> None:
        """Refuse, before training, a budget that cannot be met or counted."""
        self.update_noise(rounds)
        self.epsilon(rounds, rounds)

    def check(self, federation: FederationView) -> None:
        self.inner.check(federation)
        if self.inner.needs_single_updates:
            raise UsageError(self._refusal("its server needs_single_updates, not only their sum"))
        method = federation.method
        if isinstance(method, MomentumMethod) and method.target_state == "shared":
            raise UsageError(
                f"--privacy cannot cover {type(method).__name__}'s shared target, which no "
                "gradient trains: use --method.target_state local or reset"
            )
        if buffers := split_weights(method)[0].keys() & dict(method.named_buffers()).keys():
            raise UsageError(
                f"--privacy cannot cover BatchNorm statistics or other shared buffers, such as "
                f"{type(method).__name__}'s "
                f"{min(buffers)}: use --norm group and --method.head_norm group, and no encoder "
                "that has BatchNorm of its own"
            )

    def _refusal(self, reason: str) -> str:
        name = type(self.inner).__name__
        return f"--privacy cannot cover --algorithm {name}, as {reason}: use Average or FedProx"


def _keyed(key: int, round: int) -> np.random.Generator:
    """AES in counter mode. NumPy's own generators can be predicted from their output."""
    from randomgen import AESCounter

    return np.random.Generator(AESCounter(key=key, counter=round << 64))
