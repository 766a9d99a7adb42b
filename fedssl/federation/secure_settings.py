"""The settings that secure aggregation cannot keep its promise with."""

from fedssl.errors import UsageError, check_range
from fedssl.federation.algorithms import Average
from fedssl.federation.compression import Compression, Uncompressed
from fedssl.federation.privacy import Private
from fedssl.federation.update_steps.secure_sum import FEWEST_CLIENTS, SecureSum


def check_secure(
    step: SecureSum, algorithm: Average, compression: Compression, cohort: int, dropout: float
) -> None:
    check_range("secure_threshold", step.threshold, above=0.5, at_most=1)
    if cohort < FEWEST_CLIENTS:
        raise UsageError(
            f"--secure_aggregation cannot hide an update among {cohort}: have "
            f"{FEWEST_CLIENTS} clients or more in --clients_per_round"
        )
    if algorithm.needs_single_updates and not isinstance(algorithm, Private):
        raise UsageError(
            f"--secure_aggregation cannot cover --algorithm {type(algorithm).__name__}, as its "
            "server needs single updates: use Average or FedProx"
        )
    if not isinstance(compression, Uncompressed):
        raise UsageError(
            f"--secure_aggregation masks every value, which leaves --compression "
            f"{type(compression).__name__} nothing to save: drop one, or try --adapter LoRA"
        )
    if isinstance(algorithm, Private) and algorithm.rate < 1:
        chance = _chance_at_the_threshold(step, algorithm.rate, dropout)
        if chance > algorithm.privacy.delta / 1000:
            raise UsageError(
                f"under --privacy a round would have too few clients for --secure_aggregation "
                f"with chance {chance:.1g}, which would tell who was sampled: raise "
                "--clients_per_round, or set it to all the clients"
            )


def _chance_at_the_threshold(step: SecureSum, rate: float, dropout: float) -> float:
    """That one client more or less could decide whether the sum is opened."""
    from scipy.stats import binom

    asked = range(len(step.clients) + 1)
    too_few = binom.cdf([step.fewest(count) for count in asked], asked, 1 - dropout)
    return float(binom.pmf(asked, len(step.clients), rate) @ too_few)
