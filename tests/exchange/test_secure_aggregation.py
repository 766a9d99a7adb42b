import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
from grid import deploy, facts, simulate
from helpers import SMALL, fitted, identical, long, rows, saved_weights, state, write_classes
from hypothesis import given
from hypothesis import strategies as st

import fedssl
from fedssl.errors import Diverged
from fedssl.exchange.steps.secure_sum import SecureSum
from fedssl.flower import masked_exchange
from fedssl.flower.masking import Masker, add_mask
from fedssl.flower.wire import Payload
from fedssl.site.messages import Client, Message, TrainingLog, Update

pytestmark = pytest.mark.usefixtures("unmeasured")

# These tests hold the masks against exact sums. test_sixteen_bits.py has the default width.
EXACT = ["--secure_aggregation=true", "--secure_bits=32"]
SECURE = [*EXACT, "--clients_per_round=3", "--rounds=1"]


@pytest.fixture
def five_sites(sites):
    for number in (3, 4):
        write_classes(Path(f"sites/site{number}"), classes=2, per_class=7, seed=number)
        sites.start(f"site{number}")
    return sites


def mask_of(seed):
    tensors = {"mask": torch.zeros(10_000, dtype=torch.int32)}
    add_mask(tensors, seed, 1)
    return tensors["mask"].numpy()


def correlation(first, second):
    return abs(np.corrcoef(first, second)[0, 1])


def test_seeds_that_flower_folds_to_one_give_unrelated_masks():
    seeds = bytes(range(32)), bytes(range(4, 32)) + bytes(range(4))
    assert np.array_equal(*(pseudo_rand_gen(seed, 2**32, [(100,)]) for seed in seeds))
    assert correlation(*map(mask_of, seeds)) < 0.04


def test_a_mask_is_chacha20s_stream():
    """The first test vector of RFC 8439, appendix A.1."""
    assert mask_of(bytes(32)).tobytes()[:16].hex() == "76b8e0ada0f13d90405d6ae55386bd28"


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "batch"},
        {"algorithm": fedssl.Scaffold()},
        {"privacy": fedssl.Privacy(noise_multiplier=0, adaptive=True, count_noise=1, seed=1)},
    ],
)
def test_the_sum_equals_the_plain_one_within_its_rounding(data, options):
    options = dict(options, server=fedssl.FedAvg(), clients_per_round=4, rounds=1, secure_bits=32)
    norm = options.pop("norm", "group")
    plain, secure = (
        fitted(data, fedssl.SimCLR(**SMALL, norm=norm), secure_aggregation=choice, **options)
        for choice in (False, True)
    )
    # Four clients each lose under 16 / 2**31, and float32 rounds.
    for name, tensor in state(plain).items():
        # A sum cannot give the largest count of batches, so a counter takes their mean.
        atol = 6e-8 if tensor.is_floating_point() else 1
        torch.testing.assert_close(state(secure)[name], tensor, rtol=2e-7, atol=atol)
    torch.testing.assert_close(secure.server_state, plain.server_state)
    ours, theirs = (each.trainer.callback_metrics for each in (secure, plain))
    for name in ("train/loss", "train/images", "train/clients", "train/lr"):
        assert ours[name] == pytest.approx(float(theirs[name]), rel=1e-5)
    assert ours["update/norm"] == pytest.approx(float(theirs["update/norm"]), rel=0.05)  # by size
    assert "drift/mean" not in ours


def test_what_reaches_the_server_is_unrelated_to_any_update_and_sums_to_the_simulations(sites):
    deploy(sites, "--clients_per_round=3", "--rounds=1", out="plain")
    deployed = deploy(sites, *SECURE)
    replies = sites.received("train")
    flat = [torch.cat([r.weights[name].flatten() for name in sorted(r.weights)]) for r in replies]
    for masked in flat[3:]:
        assert masked.double().std() == pytest.approx(2**32 / 12**0.5, rel=0.01)  # uniform
        assert max(correlation(masked, update) for update in flat[:3]) < 5 / len(masked) ** 0.5
    for reply in replies[3:]:
        assert reply.facts == {}
        assert reply.extras["figures"].abs().min() > 2**40
    simulated = simulate(*SECURE)
    torch.testing.assert_close(saved_weights(deployed), saved_weights(simulated))
    for name in ("train/loss", "train/images", "comm/bytes_up", "comm/bytes_down"):
        assert rows(deployed)[-1][name] == pytest.approx(rows(simulated)[-1][name])
    assert not list(Path.home().rglob("*.secrets"))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["query.keys", "query.share", "train", "query.unmask"])
def test_the_sum_opens_when_two_of_five_sites_are_lost_at_any_stage(five_sites, stage):
    grid, flags = five_sites, ["--clients_per_round=5", "--rounds=1"]

    def losing(kind):
        return lambda e: e.metadata.message_type == kind and grid.site_of(e) in ("site1", "site3")

    grid.is_lost = losing(None if stage == "query.unmask" else "train")
    plain = deploy(grid, *flags, out="plain")
    grid.is_lost = losing(stage)
    secure = deploy(grid, *flags, *EXACT)
    assert rows(secure)[-1]["train/clients"] == (5 if stage == "query.unmask" else 3)
    torch.testing.assert_close(saved_weights(secure), saved_weights(plain), rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("lost", [(), ("s3",), ("s0", "s5")])
def test_many_sites_mask_in_overlapping_groups_whose_sum_alone_opens(monkeypatch, lost):
    def ask(kind, payloads, enough):
        replies = {}
        for site, payload in payloads.items():
            masker, facts = Masker(Path(site)), payload.facts
            if kind == "query.keys":
                replies[site] = Payload({"masking": masker.advertise()})
            elif kind == "query.share":
                assert len(facts["keys"]) == 5
                sealed = masker.share(site, facts["keys"], facts["threshold"])
                replies[site] = Payload({"masking": sealed})
            elif kind == "query.unmask":
                replies[site] = Payload({"masking": masker.reveal(facts["survivors"])})
            elif site not in lost:
                replies[site] = Payload({}, {"w": values[site].clone()})
                masker.mask(replies[site].tensors(), facts["sealed"])
        return replies

    monkeypatch.setattr(masked_exchange, "MAX_NEIGHBOURS", 6)
    values = {f"s{number}": torch.randint(1000, (50,)) for number in range(14)}
    asked = dict.fromkeys(values, Payload({"run": 1, "round": 1}))
    replies = masked_exchange.ask_masked(ask, "train", asked, 9, 9)
    total = sum(reply.weights["w"] for reply in replies.values())
    assert torch.equal(total, sum(value for site, value in values.items() if site not in lost))
    assert min(reply.weights["w"].abs().median() for reply in replies.values()) > 2**50


@given(st.lists(st.sampled_from([2, 20, 500, 140_000]), min_size=3, max_size=20), st.randoms())
def test_the_mean_keeps_its_bound_whoever_drops_out(sizes, random):
    clients = [Client(id, np.empty(size)) for id, size in enumerate(sizes)]
    step = SecureSum({"w": torch.zeros(99)}, ["w"], lambda client: len(client.rows), 0.6, [])
    told = step.send(SimpleNamespace(asked=clients))
    lightest = sorted(clients, key=step.weigh)[: step.min_replies(len(sizes))]
    for stay in (lightest, random.sample(clients, len(lightest))):
        updates = [Update(c.id, {"w": 1e-3 * torch.randn(99)}, len(c.rows)) for c in stay]
        logs = [TrainingLog.of([client], 1, {}) for client in stay]
        sites = [
            SimpleNamespace(
                clients=[client], training_log=lambda log=log: log, received=Message({}, told)
            )
            for client, log in zip(stay, logs, strict=True)
        ]
        sent = map(step.at_client, updates, sites)
        ((mean, _),) = step.receive(zip(sent, logs, strict=True))
        exact = sum(u.weight * u.delta["w"].double() for u in updates) / sum(map(step.weigh, stay))
        assert (mean.delta["w"] - exact).abs().max() <= len(sizes) * 7.5e-9


def test_under_the_threshold_nothing_is_opened_and_the_weights_stay(sites, capsys):
    sites.is_lost = lambda e: e.metadata.message_type == "train" and facts(e)["client"] == 0
    run = deploy(sites, *SECURE)
    assert "Round 1 stays masked, as fewer than 3 sites replied." in capsys.readouterr().out
    assert not sites.sent("query.unmask")
    assert identical(saved_weights(run), saved_weights(simulate("--dropout=1", "--rounds=1")))


@pytest.mark.parametrize(
    ("quorum", "cause"), [(0, "3 rounds in a row stayed masked"), (0.5, "fewer than 3 sites")]
)
def test_a_site_that_stays_lost_stops_the_run_before_its_rounds_run_out(sites, quorum, cause):
    sites.is_lost = lambda e: facts(e).get("me") == "site1"
    with pytest.raises(fedssl.UsageError, match=cause):
        deploy(sites, *SECURE, "--rounds=9", quorum=quorum)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--adapter=LoRA --method=ISogCLR",
        "--algorithm=Scaffold",
        "--method.user_verification=1 --local_steps=2 --privacy.noise_multiplier=0",
        "--method.user_verification=1 --local_steps=1",
        *long(
            "--privacy.noise_multiplier=0 --privacy.count_noise=0 --privacy.adaptive",
            "--method=BarlowTwins --method.statistics=cohort --local_steps=1 --lr=0.01",
        ),
    ],
)
def test_it_composes(sites, flags):
    for settings in sites.nodes.values():
        settings["fewest_for_moments"] = 3
    flags = [*flags.split(), "--clients_per_round=3", "--rounds=2"]
    secure, plain = deploy(sites, *flags, *EXACT), simulate(*flags)
    torch.testing.assert_close(saved_weights(secure), saved_weights(plain), rtol=1e-4, atol=1e-5)


class Tracking(fedssl.SimCLR):
    def objective(self, z1, z2):
        self.track("mine/gap", (z1 - z2).square().mean())
        self.log("mine/client", self.batch.client.float(), on_epoch=True, batch_size=1)
        if self.batch.client < 2:
            self.track("mine/early", 1 + self.batch.client.float())
        return super().objective(z1, z2)


def test_a_methods_own_metrics_come_through_the_sum(data):
    options = {"clients_per_round": 4, "rounds": 1, "secure_bits": 32}
    plain, secure = (
        fitted(data, Tracking(**SMALL), secure_aggregation=choice, **options).trainer
        for choice in (False, True)
    )
    own = {name: value for name, value in plain.callback_metrics.items() if "mine/" in name}
    assert len(own) >= 3
    torch.testing.assert_close({name: secure.callback_metrics[name] for name in own}, own)


def test_an_algorithm_that_reads_single_extras_is_refused(data):
    class Reading(fedssl.Average):
        def upload(self, site):
            return fedssl.Update(site.client.id, site.change(), 1, {"one": torch.ones(1)})

        def aggregate(self, round, uploads):
            return uploads.mean() | uploads.extras

    with pytest.raises(fedssl.UsageError, match="hides single updates"):
        fitted(data, algorithm=Reading(), secure_aggregation=True, clients_per_round=4)


def test_a_site_reveals_once_and_only_for_enough_survivors():
    def ready():
        maskers = {name: Masker(Path(name)) for name in "abcd"}
        keys = {name: masker.advertise() for name, masker in maskers.items()}
        sealed = {name: masker.share(name, keys, 3) for name, masker in maskers.items()}
        maskers["a"].mask({}, {name: letters["a"] for name, letters in sealed.items()})
        assert Path("a").stat().st_mode & 0o777 == 0o600
        assert json.loads(Path("a").read_text())["stage"] == "reveal"
        return maskers["a"]

    with pytest.raises(fedssl.UsageError):
        ready().reveal(["a", "b"])
    masker = ready()
    assert masker.reveal(["a", "b", "c"]).keys() == set("abcd")
    with pytest.raises(fedssl.UsageError):
        masker.reveal(["a", "b", "d"])


@pytest.mark.parametrize("fault", [{"fault": "nonfinite"}, {"fault_scale": 1e6}])
def test_an_update_that_would_wrap_around_is_not_applied(data, fault):
    with pytest.raises(Diverged, match="too large for --secure_aggregation or not finite"):
        fitted(data, secure_aggregation=True, clients_per_round=4, faulty=0.25, **fault)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--clients_per_round=2", "3 clients or more"),
        ("--algorithm=Median", "--algorithm Median"),
        ("--algorithm=FedSC --method=SharedSpectral", "--algorithm FedSC"),
        ("--compression=Int8", "--compression Int8"),
        ("--secure_threshold=0.5", "--secure_threshold"),
        ("--drop_nonfinite", "--drop_nonfinite"),
        ("--method.user_verification=1 --method.user_vectors=cohort", "user_vectors cohort"),
        ("--privacy.noise_multiplier=1", "would tell who was sampled"),
    ],
)
def test_what_it_cannot_hide_is_refused_by_name(refused, tiny, flags, named):
    assert named in refused(*tiny, *SECURE, *flags.split())
