"""What `auto` chooses, and how each client keeps a loss scale of its own in fp16."""

import copy
from pathlib import Path

import pytest
import torch
from helpers import (
    SMALL,
    federation,
    fitted,
    identical,
    rows,
    saved_weights,
    state,
    trainer,
    watched,
)

import fedssl
from fedssl.callbacks import Measure
from fedssl.cli import main
from fedssl.evaluation import embed
from fedssl.storage.migrations.run_options import upgrade_options


class Steep(fedssl.SimCLR):
    """Client 0's gradients are `steepness` times larger, as unusual images can make them."""

    steepness = 1.0

    def loss(self, batch):
        return super().loss(batch) * (self.steepness if batch.client == 0 else 1)


def updates(data, precision, steepness, **options):
    """Each client's, in two rounds that start from the same global weights."""
    method, algorithm = Steep(**SMALL, lr=1e-9), fedssl.Average()
    method.steepness, visits = steepness, watched(algorithm)
    options |= {"server": fedssl.FedAvg(lr=0), "clients_per_round": 4, "algorithm": algorithm}
    fitted(data, method, precision=precision, local_steps=3, **options)
    return {(visit.round, visit.client): visit.update.delta for visit in visits}


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [None, fedssl.Privacy(noise_multiplier=0)], ids=bool)
@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_no_clients_update_depends_on_anothers_data(data, precision, privacy):
    calm, steep = (updates(data, precision, s, privacy=privacy) for s in (1, 1e6))
    assert len(calm) == 8
    for (round, client), delta in calm.items():
        assert any(change.any() for change in delta.values())
        assert identical(delta, steep[round, client]) == (client != 0)


@pytest.mark.parametrize("name", ["BYOL", "MoCo", "ISogCLR", "DINO", "BarlowTwins"])
def test_nothing_of_a_clients_images_stays_in_the_model_for_the_next(data, name):
    def first_round(is_darkened):
        algorithm, method = fedssl.Average(), getattr(fedssl, name)(**SMALL, norm="batch")
        visits, options = watched(algorithm), {"partition": fedssl.IID(clients=2), "local_steps": 1}
        module = federation(copy.deepcopy(data), method, algorithm=algorithm, **options)
        if is_darkened:
            module.data.train.pixels[module.clients[0].rows] //= 2
        trainer(1).fit(module)
        assert [visit.client for visit in visits] == [0, 1]
        return [visit.update.delta for visit in visits]

    assert list(map(identical, first_round(False), first_round(True))) == [False, True]


class Slope(fedssl.Method):
    """A gradient of 200 through fp16, which holds it under a scale of 256 but not of 512."""

    def build(self, spec):
        self.encoder, self.w = torch.nn.Identity(), torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return 200 * self.w.half().float()


ONE_CLIENT = {"partition": fedssl.IID(clients=1), "clients_per_round": 1, "local_steps": 5}


def test_skipped_steps_are_logged_and_a_client_keeps_the_scale_that_it_found(data):
    options = ONE_CLIENT | {"precision": "16", "server": fedssl.FedAvg()}
    for rounds, share, taken in [(1, 2 / 5, 3), (2, 0, 8)]:
        module = fitted(data, Slope(lr=0.001), rounds, **options)
        assert module.trainer.callback_metrics["train/skipped_share"] == pytest.approx(share)
        assert module.method.w.item() == pytest.approx(-0.2 * taken)


def test_scaffold_reads_the_gradient_off_the_steps_that_were_taken(data):
    options = ONE_CLIENT | {"precision": "16", "algorithm": fedssl.Scaffold()}
    assert fitted(data, Slope(lr=0.001), 1, **options).server_state["w"] == pytest.approx(200)


def test_pooled_training_logs_its_skipped_steps(train):
    run = train("--centralized", "--precision=16", "--method.temperature=1e-4", "--local_steps=1")
    assert rows(run)[1]["train/skipped_share"] == 1


@pytest.mark.parametrize(("first", "then"), [("32", "16"), ("16", "32")])
def test_a_checkpoint_goes_on_in_another_precision(data, first, then):
    options = {"server": fedssl.FedAvg(), "local_steps": 1}
    begun = fitted(data, fedssl.SimCLR(**SMALL, lr=0.01), rounds=1, precision=first, **options)
    begun.trainer.save_checkpoint("first.ckpt")
    resumed = federation(data, fedssl.SimCLR(**SMALL, lr=0.01), precision=then, **options)
    trainer(2).fit(resumed, ckpt_path="first.ckpt")
    whole = fitted(data, fedssl.SimCLR(**SMALL, lr=0.01), precision="32", **options)
    before, after, exact = (
        torch.cat([p.flatten() for p in each.parameters()]) for each in (begun, resumed, whole)
    )
    assert (after - exact).norm() < 0.2 * (exact - before).norm()
    torch.testing.assert_close(state(resumed), state(whole), atol=2e-3, rtol=0)


@pytest.fixture
def with_bf16(monkeypatch):
    """Call it to give this processor bf16, or to take that away."""
    return lambda has: monkeypatch.setattr("fedssl.site.precision.cpu_has_bf16", lambda: has)


@pytest.mark.parametrize(("has", "name"), [(True, "bf16-mixed"), (False, "32-true")])
def test_auto_is_bf16_on_a_processor_that_has_it(data, with_bf16, has, name):
    with_bf16(has)
    auto, named = (fitted(data, rounds=1, local_steps=1, precision=p) for p in ("auto", name))
    assert identical(state(auto), state(named))


@pytest.mark.parametrize("from_script", [False, True])
def test_a_stored_run_keeps_its_precision_on_such_a_processor(data, with_bf16, from_script):
    def run(out, **options):
        module = federation(data, local_steps=1)
        fedssl.Run(module, rounds=2, out=out, measures=[], report=False, **options).fit()

    run("whole")
    run("paused", stop_after=1)
    with_bf16(True)
    if from_script:
        run("paused", resume=True)
    else:
        assert main(["train", "--resume=paused"]) == 0
    assert identical(saved_weights("paused"), saved_weights("whole"))


def test_an_older_deployment_keeps_float32():
    assert upgrade_options({"format_version": 4, "precision": "auto"})["precision"] == "32-true"
    assert upgrade_options({"format_version": 5, "precision": "auto"})["precision"] == "auto"


def test_there_the_measures_before_the_last_take_their_features_in_bf16(data, monkeypatch):
    class Errors(Measure):
        def measure(self, snapshot):
            exact = embed(snapshot.method.encoder, data.test.pixels)
            errors.append(float((snapshot.features("test") - exact).norm() / exact.norm()))
            return {}

    errors = []
    monkeypatch.setattr("fedssl.callbacks.snapshot.cpu_has_bf16", lambda: True)
    fitted(data, precision="bf16", local_steps=1, callbacks=[Errors(every=1)])
    assert 0 < min(errors[:2]) <= max(errors[:2]) < 0.02
    assert errors[2:] == [0]


def test_a_run_that_a_callback_stops_ships_a_head_for_its_float32_encoder(train, monkeypatch):
    Path("stopping.py").write_text(
        "from lightning.pytorch import Callback\n"
        "class Stop(Callback):\n"
        "    def on_train_epoch_end(self, trainer, module):\n"
        "        trainer.should_stop = True\n"
    )
    monkeypatch.setattr("fedssl.callbacks.snapshot.cpu_has_bf16", lambda: True)
    flags = ["--precision=bf16", "--local_steps=1", "--eval_every=1"]
    stopped = train(*flags, "--rounds=3", "--callbacks+=stopping.Stop", out="stopped")
    assert main(["refit", "stopped", "--out=exact", "--report=false"]) == 0
    heads = (fedssl.load_classifier(run).weight for run in (stopped, "exact"))
    torch.testing.assert_close(*heads, rtol=1e-4, atol=1e-4)
