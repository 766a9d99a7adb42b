import math
from pathlib import Path

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from helpers import (
    SMALL,
    federation,
    fitted,
    identical,
    rows,
    saved_weights,
    state,
    summary,
    trainer,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import gammaln, logsumexp
from scipy.stats import kstest, norm

import fedssl
from fedssl import FedAvg, Privacy, SimCLR
from fedssl.cli import main
from fedssl.exchange.privacy.account import secret_stream
from fedssl.exchange.privacy.accounting import epsilon_spent, least_epsilon
from fedssl.exchange.steps.noise import normal
from fedssl.federation.privacy import classical_gaussian_sigma, exact_gaussian_sigma
from fedssl.reporting.page import write_report
from fedssl.storage import RunRecord


def change(data, privacy, method=None, rounds=1, **options):
    """The global weights' whole change, as one vector."""
    module = federation(data, method, privacy=privacy, server=FedAvg(), **options)
    before = torch.cat([p.flatten() for p in module.parameters()]).detach()
    trainer(rounds).fit(module)
    return torch.cat([p.flatten() for p in module.parameters()]).detach() - before


def renyi_epsilon(rate, noise, rounds, delta=1e-5):
    def at(a):
        j = np.arange(a + 1)
        terms = gammaln(a + 1) - gammaln(j + 1) - gammaln(a - j + 1) + (j * j - j) / (2 * noise**2)
        rdp = logsumexp(terms + (a - j) * math.log1p(-rate) + j * math.log(rate)) / (a - 1)
        return rounds * rdp + math.log(1 - 1 / a) - math.log(delta * a) / (a - 1)

    return min(map(at, range(2, 257)))


@pytest.mark.parametrize(
    ("rate", "noise", "rounds", "accountant", "expected"),
    [
        (0.1, 1, 1000, "rdp", 27.163494),
        (0.01, 1.1, 10_000, "rdp", 5.632),
        (0.01, 1.1, 10_000, "prv", 5.2029),
    ],
)
def test_epsilon_equals_known_values(rate, noise, rounds, accountant, expected):
    assert epsilon_spent(noise, rate, rounds, 1e-5, accountant) == pytest.approx(expected, rel=1e-4)


def test_the_least_epsilon_is_that_of_endless_noise():
    assert least_epsilon(1e-5, "rdp") == pytest.approx(epsilon_spent(1e6, 1, 1, 1e-5), rel=1e-6)


def test_prv_gives_way_to_rdp_where_its_grid_would_fill_the_memory():
    assert epsilon_spent(1e-3, 1, 3, 1e-5, "prv") == epsilon_spent(1e-3, 1, 3, 1e-5, "rdp")


def test_the_gaussian_mechanisms_equal_known_values():
    assert classical_gaussian_sigma(1, 1e-5, 2) == pytest.approx(2 * 4.8448, rel=1e-5)
    assert exact_gaussian_sigma(1, 1e-5, 2) == pytest.approx(2 * 3.7306316)
    with pytest.raises(ValueError, match="exact"):
        classical_gaussian_sigma(9, 1e-5)


@given(st.floats(0.01, 50), st.floats(-10, -1))
def test_the_exact_mechanism_spends_exactly_delta(epsilon, log_delta):
    sigma = exact_gaussian_sigma(epsilon, 10**log_delta)
    a, b = 1 / (2 * sigma), epsilon * sigma
    assert norm.cdf(a - b) - math.exp(epsilon) * norm.cdf(-a - b) == pytest.approx(10**log_delta)


def test_without_noise_clip_or_sampling_it_is_unweighted_averaging(data):
    equal = fedssl.Average(weighting="equal")
    private = change(data, Privacy(noise_multiplier=0, clip=1e6), clients_per_round=4)
    torch.testing.assert_close(private, change(data, None, clients_per_round=4, algorithm=equal))


def test_the_whole_update_is_clipped_as_one_vector(data):
    one = {"partition": fedssl.IID(clients=1), "clients_per_round": 1}
    free, clipped = (
        change(data, None, **one),
        change(data, Privacy(noise_multiplier=0, clip=0.01), **one),
    )
    assert free.norm() > 0.1
    torch.testing.assert_close(clipped, 0.01 * free / free.norm(), atol=2e-7, rtol=1e-3)


@pytest.mark.parametrize("dropout", [0, 1])
def test_the_noise_has_its_scale_on_every_weight_even_in_an_empty_round(data, dropout):
    method = SimCLR(**SMALL, lr=0, user_verification=1, user_vectors="learned")
    privacy = Privacy(noise_multiplier=3, clip=0.1, seed=0)
    noise = change(data, privacy, method, dropout=dropout)
    assert noise.std() == pytest.approx(3 * 0.1 / 2, rel=0.01)
    assert noise.mean().abs() < 0.002
    assert noise[-4 * 128 :].view(4, 128).std(dim=1).tolist() == pytest.approx([0.15] * 4, rel=0.25)


@pytest.mark.slow
@pytest.mark.usefixtures("unmeasured")
def test_clients_join_independently_at_the_rate(train):
    flags = ["--privacy.noise_multiplier=0", "--privacy.seed=0", "--partition.clients=10"]
    run = train(*flags, "--rounds=150", "--local_steps=1", "--eval_every=999")
    sizes = [row["train/clients"] for row in rows(run)[1:]]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((2, 10 * 0.2 * 0.8), rel=0.25)
    assert min(sizes) == 0


def test_an_adaptive_clip_follows_its_rule_and_the_update_pays_for_it(data):
    shrinking = Privacy(noise_multiplier=0, clip=100, adaptive=True, count_noise=0)
    module = fitted(data, rounds=3, privacy=shrinking, clients_per_round=4)
    assert module.server_state["clip"] == pytest.approx(100 * math.exp(-0.3))
    noisy = Privacy(noise_multiplier=1, adaptive=True, count_noise=0.6, seed=0)
    expected = (1 - 1.2**-2) ** -0.5 / 2
    assert change(data, noisy, SimCLR(**SMALL, lr=0)).std() == pytest.approx(expected, rel=0.01)


@pytest.mark.usefixtures("unmeasured")
def test_epsilon_is_logged_every_round_and_carried_through_a_resume(train):
    run = train("--privacy.noise_multiplier=4", "--rounds=4", "--stop_after=2")
    assert main(["train", "--resume=run"]) == 0
    for round, row in enumerate(rows(run)[1:], start=1):
        bound = renyi_epsilon(0.5, 4, round)  # on whole orders alone, so a little looser
        assert 0.99 * bound <= row["privacy/epsilon"] <= bound + 1e-6
    assert round == 4


@pytest.mark.slow
@pytest.mark.usefixtures("unmeasured")
def test_a_budget_is_spent_over_the_whole_run_which_then_cannot_grow(train, refused):
    run = train("--privacy.epsilon=2", "--rounds=3")
    assert 1.98 <= summary(run)["privacy/epsilon"] <= 2
    assert "--privacy.epsilon" in refused("--resume=run", "--rounds=4")


@pytest.mark.usefixtures("unmeasured")
def test_nothing_stored_repeats_the_noise(train):
    first = train("--privacy.noise_multiplier=1", "--privacy.clip=0.01", out="first")
    assert main(["train", "--config=first/config.yaml", "--out=second"]) == 0
    assert not identical(saved_weights(first), saved_weights("second"))


def test_the_secret_is_not_drawn_from_any_seeded_generator(data):
    first, second = (state(fitted(data, privacy=Privacy(noise_multiplier=1))) for _ in range(2))
    assert not identical(first, second)


@pytest.mark.usefixtures("unmeasured")
def test_a_later_layer_may_swap_the_budget_for_a_noise(train):
    run = train("--config=configs/methods/private.yaml", "--privacy.noise_multiplier=0")
    assert rows(run)[1]["privacy/epsilon"] == math.inf


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--norm=batch", "BatchNorm"),
        ("--method=BYOL", "BYOL"),
        ("--algorithm=Scaffold", "Scaffold"),
        ("--method=DINO", "--method.target_state"),
        ("--centralized", "--centralized"),
        ("--method=VICReg --method.statistics=cohort", "has no bound"),
        ("--privacy.epsilon=1", "exactly one"),
        ("--privacy.adaptive", "--privacy.count_noise"),
        ("--privacy.noise_multiplier=1e-300", "--privacy.noise_multiplier 1e-300"),
        ("--privacy.accountant=prv --privacy.delta=1e-16", "--privacy.delta"),
        ("--privacy.noise_multiplier=None --privacy.epsilon=0.001", "less than 0.00837"),
        ("--privacy.clip=0", "--privacy.clip"),
        ("--privacy.noise_multiplier=None --privacy.clip=2", "exactly one"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_by_name(tiny, refused, flags, words):
    assert words in refused(*tiny, "--privacy.noise_multiplier=1", *flags.split())
    assert not Path("runs").exists()


class Halving(fedssl.Average):
    def aggregate(self, round, uploads):
        return {name: change / 2 for name, change in uploads.mean().items()}


class SavingAClient(fedssl.Average):
    def scored_models(self, federation):
        return {"client": federation.client_model(federation.clients[0])}


@pytest.mark.parametrize("cls", [fedssl.Median, fedssl.baselines.Alone, SavingAClient])
def test_an_algorithm_known_to_need_more_than_the_sum_is_refused_at_once(data, cls):
    with pytest.raises(
        fedssl.UsageError, match=f"--privacy cannot cover --algorithm {cls.__name__}"
    ):
        federation(data, algorithm=cls(), privacy=Privacy(noise_multiplier=1))


def test_the_statistics_and_the_update_together_cost_what_is_accounted(data):
    told = []

    class Listening(fedssl.Average):
        def send(self, round, client):
            told.append(round.sites.standing_extras[client.id]["cohort/means/verification/second"])
            return super().send(round, client)

    method = SimCLR(**SMALL, lr=0, user_verification=1)
    privacy = Privacy(noise_multiplier=30, clip=0.1, statistics_share=0.25, seed=0)
    noise = change(data, privacy, method, algorithm=Listening(), clients_per_round=4)
    # Each sum is over 4 clients, and one client's two moments have a length of the root of 2.
    of_update, of_statistics = noise.std() * 4 / 0.1, told[0].std() * 4 / 2**0.5
    assert of_statistics == pytest.approx(30 / 0.25**0.5, rel=0.03)
    assert (of_update**-2 + of_statistics**-2) ** -0.5 == pytest.approx(30, rel=0.015)


def test_a_value_longer_than_its_bound_is_clipped(data):
    seen = []

    class Boasting(SimCLR):
        def objective(self, z1, z2):
            seen.append(self.cohort_mean("long", z1.new_full((4,), 50), bound=1))
            return super().objective(z1, z2)

    change(data, Privacy(noise_multiplier=0), Boasting(**SMALL), clients_per_round=4, local_steps=1)
    assert seen[-1].tolist() == pytest.approx([0.5] * 4)


@pytest.mark.parametrize("dropout", [0, 1])
def test_an_algorithm_that_needs_only_the_sum_gets_it_with_the_noise(data, dropout):
    privacy = Privacy(noise_multiplier=1, seed=0)
    halved = change(data, privacy, algorithm=Halving(), dropout=dropout)
    torch.testing.assert_close(halved, change(data, privacy, dropout=dropout) / 2)


def ask(algorithm, round, clients):
    return round.exchange(clients, lambda _: fedssl.Message(round.weights), algorithm.visit)


@pytest.mark.parametrize(
    ("run_round", "words"),
    [
        (lambda self, r: next(iter(ask(self, r, r.cohort))).delta, "hides single"),
        (lambda self, r: ask(self, r, r.cohort).mean(lambda update: update), "hides single"),
        (lambda self, r: ask(self, r, r.cohort).collect(), "hides single"),
        (lambda self, r: len(ask(self, r, r.cohort)), "hides single"),
        (lambda self, r: ask(self, r, r.cohort).replying, "hides single"),
        (lambda self, r: ask(self, r, r.cohort).mean() | ask(self, r, r.cohort).mean(), "once"),
        (lambda self, r: ask(self, r, r.clients[:1]).mean(), "once"),
        (lambda self, r: {}, "once"),
    ],
)
def test_an_algorithm_that_asks_for_more_never_moves_the_weights(data, run_round, words):
    cls = type("Wrong", (fedssl.Average,), {"run_round": run_round})
    privacy = Privacy(noise_multiplier=1)
    module = federation(data, algorithm=cls(), privacy=privacy, clients_per_round=4)
    before = state(module)
    with pytest.raises(fedssl.UsageError, match=words):
        trainer(1).fit(module)
    assert identical(state(module), before)


def test_a_side_payload_is_refused(data):
    class Telling(fedssl.Average):
        def upload(self, site):
            return fedssl.Update(site.client.id, site.change(), 1, {"mean": site.images.sum()})

    with pytest.raises(fedssl.UsageError, match=r"Telling.*mean"):
        fitted(data, algorithm=Telling(), privacy=Privacy(noise_multiplier=1), clients_per_round=4)


@pytest.mark.slow
def test_the_report_shows_no_training_image_and_no_figure_of_one_client(train):
    run = train("--privacy.noise_multiplier=1", "--report=true")
    assert not (run / "exhibits.safetensors").exists()
    assert not [name for row in rows(run) for name in row if name.startswith("probe_clients")]
    assert write_report(RunRecord(run)).keys() == {
        "learning",
        "diagnostics",
        "spectrum",
        "temperatures",
    }


def test_the_noise_is_normal_and_comes_from_aes_in_counter_mode():
    key, round = 0x0123456789ABCDEF_FEDCBA9876543210, 3
    aes = Cipher(algorithms.AES(key.to_bytes(16, "little")), modes.ECB()).encryptor()
    block = aes.update((round << 64).to_bytes(16, "little"))
    assert secret_stream(key, round).bit_generator.random_raw(2).tobytes() == block
    assert kstest(normal(secret_stream(key, round), (100_000,)), "norm").pvalue > 0.01
