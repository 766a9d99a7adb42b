"""Refuses settings that cannot go together, each in one line and before training."""

import math

from fedssl.data.facts import DataFacts
from fedssl.errors import UsageError
from fedssl.exchange.privacy.account import Account
from fedssl.exchange.steps.secure_sum import FEWEST_CLIENTS, SecureSum
from fedssl.federation.algorithms.average import Average
from fedssl.federation.clock import Clock
from fedssl.federation.shortcuts import overrides
from fedssl.methods import Method
from fedssl.methods.momentum import MomentumMethod
from fedssl.models.heads import MomentVerification
from fedssl.site.passes import Trial
from fedssl.site.weights import split_weights

_OFF = "or give --secure_aggregation false"


def check_cohort_size(clients_per_round: int | None, clients: int) -> None:
    if clients_per_round and clients_per_round > clients:
        raise UsageError(
            f"--clients_per_round {clients_per_round}, from a flag or config, is more than the "
            f"{clients} of --partition.clients: lower it"
        )


def check_stragglers(stragglers: float, local_steps: int | None) -> None:
    if stragglers and local_steps == 1:
        raise UsageError("--stragglers take fewer steps than others: raise --local_steps")


def check_secure(algorithm: Average, compression: str | None, cohort_size: int) -> None:
    """Refuses secure aggregation with too few clients, compression, or an unsuited algorithm.

    An algorithm is unsuited if it reads single updates. `compression` is the name of any in use.
    """
    if cohort_size < FEWEST_CLIENTS:
        raise UsageError(
            f"--secure_aggregation cannot hide an update among {cohort_size}: have "
            f"{FEWEST_CLIENTS} clients or more in --clients_per_round, {_OFF}"
        )
    if algorithm.needs_single_updates:
        raise UsageError(
            f"--secure_aggregation cannot cover --algorithm {type(algorithm).__name__}, as its "
            f"server needs single updates: use Average, FedProx or Scaffold, {_OFF}"
        )
    if compression:
        raise UsageError(
            f"--secure_aggregation masks every value, which leaves --compression {compression} "
            f"nothing to save: try --adapter LoRA in its place, {_OFF}"
        )


def check_private(
    account: Account, algorithm: Average, method: Method, trial: Trial, data: DataFacts
) -> None:
    """Refuses whatever would let a client's data reach the server outside the noised sums.

    `trial` tells which values the method's loss shares through `cohort_mean`, and their bounds.
    """
    name = type(method).__name__
    if data.has_own_range:
        raise UsageError(
            "--privacy cannot cover a range of raw values that is found from the images: give "
            "--data.range, such as 0,4095"
        )
    if algorithm.needs_single_updates:
        raise account.refusal("its server needs_single_updates, not only their sum")
    if overrides(algorithm, Average, "client_methods", "scored_models"):
        raise account.refusal("it may save other models than the global one")
    if isinstance(method, MomentumMethod) and method.target_state == "shared":
        raise UsageError(
            f"--privacy cannot cover {name}'s shared target, which no gradient trains: use "
            "--method.target_state local or reset"
        )
    if buffers := split_weights(method)[0].keys() & dict(method.named_buffers()).keys():
        raise UsageError(
            f"--privacy cannot cover BatchNorm statistics or other shared buffers, such as "
            f"{name}'s {min(buffers)}: use --norm group and --method.head_norm group, and no "
            "encoder that has BatchNorm of its own"
        )
    if unbounded := [value for value, bound in trial.bounds.items() if bound is None]:
        raise UsageError(
            f"--privacy cannot cover {name}'s cohort_mean({unbounded[0]!r}), which has no bound: "
            "give that call one, or use --method.statistics client where the method has it"
        )


def check_secret_cohort(account: Account, step: SecureSum, dropout: float) -> None:
    """Refuses a private run in which too few clients might reply for secure aggregation.

    The server could then not unmask the sum, which would reveal something of how many clients were
    sampled. So where clients are sampled, the chance of such a round may be at most a thousandth of
    the budget's delta. `dropout` is the chance that a sampled client does not reply.
    """
    from scipy.stats import binom

    asked = range(account.clients + 1)
    too_few = binom.cdf([step.min_replies(count) for count in asked], asked, 1 - dropout)
    chance = float(binom.pmf(asked, account.clients, account.sampling_rate) @ too_few)
    if account.sampling_rate < 1 and chance > account.privacy.delta / 1000:
        raise UsageError(
            f"under --privacy a round would have too few clients for --secure_aggregation "
            f"with chance {chance:.1g}, which would tell who was sampled: raise "
            "--clients_per_round, or set it to all the clients"
        )


def check_cohort(
    method: Method, trial: Trial, algorithm: Average, cohort_size: int, hidden_by: str | None
) -> None:
    """Refuses a loss that uses values from the round's other clients, if the run cannot share any.

    Such a loss calls `cohort_mean`, or has user verification (telling which client a view came
    from). It needs all of a round's clients to start from the same model. Verification also needs
    at least two clients, and one form of it shows each client's mean embedding to the server.

    Args:
        trial: Tells which values the loss gives to `cohort_mean`.
        hidden_by: The flag that hides single updates from the server, if any does.
    """
    if algorithm.is_asynchronous and (trial.values or method.meets_cohort):
        raise UsageError(
            f"--algorithm {type(algorithm).__name__} has no cohort that shares one model, which "
            "the sums of verification and of cohort_mean need: use --method.user_vectors learned, "
            "--method.statistics client, or --algorithm Average"
        )
    verifies = method.meets_cohort or isinstance(
        getattr(method, "verifier", None), MomentVerification
    )
    flag, remedy = f"--method.user_vectors {method.user_vectors}", "--method.user_vectors learned"
    if not verifies:
        flag, remedy = f"{type(method).__name__}'s cohort_mean", "--algorithm Average"
    if method.meets_cohort and (hidden_by or trial.values):
        raise UsageError(
            f"{hidden_by or 'A loss that calls cohort_mean'} cannot cover {flag}, which shows each "
            "client's mean embedding to the server and the others: use "
            "--method.user_vectors moments"
        )
    if algorithm.keeps_weights and (verifies or trial.values):
        raise UsageError(
            f"{flag} compares clients under one model, and with this --algorithm each has its "
            f"own: use {remedy}"
        )
    if verifies and cohort_size < 2:
        raise UsageError(
            f"{flag} needs others to compare with: set --clients_per_round to 2 or more, or use "
            f"{remedy}"
        )


def check_clock(clock: Clock, algorithm: Average, is_private: bool, is_deployed: bool) -> None:
    """Refuses simulated client speeds in a deployment or a private run, and a useless deadline.

    A deadline is useless if the algorithm is asynchronous, or if no client can meet it.
    """
    name = f"--algorithm {type(algorithm).__name__}"
    remedy = "drop --client_speed, --client_bandwidth, --client_spread and --deadline"
    if algorithm.is_asynchronous:
        remedy = f"use --algorithm Average in place of {name}"
    if is_deployed:
        raise UsageError(f"real sites keep real time, and not a simulated clock: {remedy}")
    if is_private:
        raise UsageError(f"--privacy cannot cover a cohort that speed helps to choose: {remedy}")
    if algorithm.is_asynchronous and math.isfinite(clock.deadline):
        raise UsageError(f"{name} never waits for a slow client: drop --deadline")
    clock.check_deadline()
