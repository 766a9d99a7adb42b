"""Two bytes for each trained weight, each way, under masks."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from grid import deploy, simulate
from helpers import SMALL, federation, identical, rows, saved_weights, state, trainer
from hypothesis import given
from hypothesis import strategies as st

import fedssl
from fedssl.cli import main
from fedssl.exchange.steps.base import Total
from fedssl.exchange.steps.secure_sum import SecureSum
from fedssl.site.messages import Client, Message, TrainingLog, Update

pytestmark = pytest.mark.usefixtures("unmeasured")

MASKED = ["--secure_aggregation=true", "--clients_per_round=3"]


class Cohort:
    """Takes updates of the tensors a and b through a masked sum, round after round."""

    def __init__(self, sizes):
        self.clients = [Client(id, np.empty(size)) for id, size in enumerate(sizes)]
        self.step = SecureSum(
            {"a": torch.zeros(1)}, "ab", lambda c: len(c.rows), 0.6, [], bits=16, update="visit"
        )
        self.logged = {}
        self.round = SimpleNamespace(asked=self.clients, log=self.logged.__setitem__)

    def mean(self, deltas):
        told, sent = Message({}, self.step.send(self.round)), []
        for id, delta in deltas.items():
            log = TrainingLog.of([client := self.clients[id]], 1, {})
            site = SimpleNamespace(
                clients=[client], training_log=lambda log=log: log, received=told
            )
            sent.append((self.step.at_client(Update(id, delta, len(client.rows)), site), log))
        self.dtype = sent[0][0].delta["a"].dtype
        ((mean, _),) = self.step.receive(sent)
        total = self.step.at_server(Total(mean.delta, mean.weight, {0: mean.extras}), self.round)
        assert total.extras == {0: {}}
        return total.delta

    def alike(self, a, b):
        delta = {"a": torch.tensor([a, -a / 2]), "b": torch.tensor([b, -b / 2])}
        return {k: t.tolist() for k, t in self.mean({c.id: delta for c in self.clients}).items()}


@given(
    st.lists(st.sampled_from([20, 50, 500]), min_size=3, max_size=12),
    st.floats(-9, 0),
    st.randoms(),
)
def test_the_mean_is_within_half_a_step_for_each_site_at_any_scale(sizes, exponent, random):
    cohort, scales = Cohort(sizes), {"a": 10**exponent, "b": 0.01}

    def drawn(ids):
        return {id: {k: s * (2 * torch.rand(99) - 1) for k, s in scales.items()} for id in ids}

    cohort.mean(drawn(range(len(sizes))))
    stay = random.sample(range(len(sizes)), cohort.step.min_replies(len(sizes)))
    mean, weight = cohort.mean(deltas := drawn(stay)), sum(sizes[id] for id in stay)
    assert cohort.dtype == torch.int16
    for name, scale in scales.items():
        exact = sum(sizes[id] * deltas[id][name].double() for id in stay) / weight
        step = 6 * scale / 32_000 * sum(sizes) / weight
        assert (mean[name] - exact).abs().max() <= len(stay) * step / 2


def test_a_sudden_large_change_is_cut_and_never_wraps_and_the_range_then_follows():
    cohort = Cohort([7, 7, 30])
    cohort.alike(1e-3, 1e-3)
    assert cohort.alike(1.0, 1e-3)["a"] == pytest.approx([6e-3, -6e-3], rel=1e-3)
    assert cohort.logged["comm/cut_share"] == 0.5
    assert cohort.alike(1.0, 1e-3)["a"] == pytest.approx([1, -0.5], rel=1e-3)
    assert cohort.logged["comm/cut_share"] == 0


def test_a_tensor_that_stood_still_can_begin_to_move():
    cohort = Cohort([5, 5, 5])
    cohort.alike(0.0, 0.0)
    assert cohort.alike(0.0, 0.01)["b"] == pytest.approx([0.01, -0.005], rel=1e-3)
    assert cohort.alike(0.02, 0.01)["a"] == pytest.approx([0.02, -0.01], rel=1e-3)
    assert cohort.dtype == torch.int16


def test_one_large_site_among_small_ones_is_not_cut_round_after_round():
    cohort = Cohort([500] + [20] * 9)
    deltas = {id: dict.fromkeys("ab", torch.tensor([0.001 if id else 0.1])) for id in range(10)}
    cohort.mean(deltas)
    assert cohort.mean(deltas)["a"].item() == pytest.approx((50 + 0.18) / 680, rel=1e-3)
    assert (cohort.dtype, cohort.logged["comm/cut_share"]) == (torch.int16, 0)


def test_sites_of_very_different_sizes_keep_their_precision():
    cohort = Cohort([2, 2, 2, 100_000, 100_000])
    cohort.alike(0.01, 0.01)
    mean = cohort.mean(dict.fromkeys(range(3), dict.fromkeys("ab", torch.tensor([0.0123]))))
    assert mean["a"].item() == pytest.approx(0.0123, rel=1e-5)


def test_a_deployment_sends_two_bytes_each_way_and_resumes_to_its_simulations_weights(sites):
    flags = [*MASKED, "--server=FedMuon"]
    deploy(sites, *flags, "--stop_after=2")
    deployed = deploy(sites, "--resume=deployed")
    assert identical(saved_weights(deployed), saved_weights(simulate(*flags)))
    down, up = sites.sent("train"), sites.received("train")
    assert {t.dtype for payload in down for t in payload.weights.values()} == {torch.float16}
    assert {t.dtype for payload in up[3:] for t in payload.weights.values()} == {torch.int16}
    masked = torch.cat([t.flatten() for t in up[-1].weights.values()])
    assert masked.double().std() == pytest.approx(2**16 / 12**0.5, rel=0.01)  # uniform
    for way, payloads in {"down": down, "up": up}.items():
        on_the_wire = sum(t.nbytes for p in payloads[-3:] for t in p.tensors().values())
        assert rows(deployed)[-1][f"comm/bytes_{way}"] == on_the_wire < 3 * 2.02 * len(masked)


def test_sites_train_from_the_rounded_weights_and_the_server_steps_on_its_own(data):
    def change(is_masked):
        options = {"server": fedssl.FedAvg(), "clients_per_round": 4}
        module = federation(data, secure_aggregation=is_masked, **options)
        for parameter in () if is_masked else module.parameters():
            parameter.data.copy_(parameter.half())
        before = state(module)
        trainer(1).fit(module)
        return {name: t - before[name] for name, t in state(module).items()}

    torch.testing.assert_close(change(True), change(False), rtol=0, atol=3e-7)


def as_before_there_was_a_choice(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    checkpoint = torch.load(run / "last.ckpt", weights_only=True)
    del config["secure_bits"], checkpoint["config"]["secure_bits"], checkpoint["secure_ranges"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save(checkpoint, run / "last.ckpt")


def test_a_stored_run_goes_on_with_32_bits(train):
    flags = [*MASKED, "--rounds=3", "--secure_bits=32", "--classifier.enabled=false"]
    whole = train(*flags, out="whole")
    as_before_there_was_a_choice(train(*flags, "--stop_after=1"))
    assert main(["train", "--resume=run"]) == 0
    assert identical(saved_weights("run"), saved_weights(whole))


def test_so_does_that_of_a_script_which_names_no_width(data):
    def fit(out, bits=None, **options):
        given = {"secure_aggregation": True} | ({"secure_bits": bits} if bits else {})
        model = fedssl.Federation(
            fedssl.SimCLR(**SMALL), data, partition=fedssl.IID(clients=3), **given
        )
        quiet = {"measures": [], "report": False, "wandb": fedssl.Tracking(mode="disabled")}
        fedssl.Run(model, rounds=2, out=out, **quiet, **options).fit()
        return saved_weights(out)

    fit("run", 32, stop_after=1)
    as_before_there_was_a_choice(Path("run"))
    assert identical(fit("run", resume=True), fit("whole", 32))
