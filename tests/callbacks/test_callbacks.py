import math

import pytest
import torch
from helpers import SMALL, federation, fitted, identical, state, trainer, write_classes
from lightning.pytorch.loggers import Logger
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import top_k_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedssl
from fedssl.callbacks import KNN, EffectiveRank, LinearProbe, Measure, TemperatureDynamics
from fedssl.evaluation import effective_rank, features

ALL = [LinearProbe, KNN, EffectiveRank, TemperatureDynamics]


class Memory(Logger):
    name = version = ""

    def __init__(self):
        self.rounds = {}

    def log_metrics(self, metrics, step=None):
        if "round" in metrics:
            self.rounds.setdefault(metrics["round"], {}).update(metrics)

    def log_hyperparams(self, params):
        pass


def logged(module, callbacks, rounds=2, data=None):
    memory = Memory()
    trainer(rounds, callbacks=callbacks, logger=memory, log_every_n_steps=1).fit(module, data)
    return memory.rounds


class Dice(Measure):
    def measure(self, snapshot):
        return {"dice/roll": torch.rand(())}


class Dropping(fedssl.SimCLR):
    def objective(self, z1, z2):
        return super().objective(torch.dropout(z1, 0.2, train=True), z2)


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [False, True])
def test_measuring_never_changes_training(data, pooled):
    def weights(callbacks):
        method = Dropping(**SMALL, norm="batch", head_norm="batch")
        if pooled:
            trainer(3, callbacks=callbacks).fit(method, fedssl.Pooled(data, batch_size=16))
        else:
            fitted(data, method, 3, callbacks)
        return state(method)

    assert identical(weights([cls() for cls in [*ALL, Dice]]), weights([]))


@pytest.mark.parametrize("pooled", [False, True])
def test_round_zero_every_few_rounds_and_the_last_are_measured(data, pooled):
    callbacks = [cls(every=2) for cls in ALL]
    if pooled:
        rounds = logged(fedssl.SimCLR(**SMALL), callbacks, 5, fedssl.Pooled(data))
    else:
        rounds = logged(federation(data), callbacks, 5)
    for name in ["probe/accuracy", "knn/val_accuracy", "rank/projection", "temperature/entropy"]:
        assert [round for round, row in rounds.items() if name in row] == [0, 2, 4, 5]
    assert [row["temperature/mean"] for row in rounds.values()] == [0.5] * 6


def test_measures_use_upright_images_and_the_global_encoder(data):
    module = federation(data, partition=fedssl.JointShift(clients=4))
    last = logged(module, [LinearProbe(labels=30, l2=0.01), EffectiveRank(images=40)])[2]
    with torch.no_grad():
        train, val, test = (
            module(split.pixels / 255) for split in (data.train, data.val, data.test)
        )
        projections = module.method.projector(train[:40])
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=1 / 0.3, tol=1e-8))
    reference.fit(train[:30], data.train.labels[:30])
    assert last["probe/accuracy"] == pytest.approx(reference.score(test, data.test.labels))
    assert last["probe/val_accuracy"] == pytest.approx(reference.score(val, data.val.labels))
    assert last["rank/effective"] == pytest.approx(effective_rank(train[:40]), rel=1e-4)
    assert last["rank/projection"] == pytest.approx(effective_rank(projections), rel=1e-4)


def test_top5_appears_only_with_more_than_five_classes(data, tmp_path):
    assert "probe/top5_accuracy" not in logged(federation(data), [LinearProbe()], 1)[0]
    many = fedssl.ImageData(write_classes(tmp_path / "many", classes=12, per_class=10))
    many.test.labels.copy_(many.test.labels.roll(1))  # or the top five would always hold the truth
    module = federation(many)
    row = logged(module, [LinearProbe(l2=0.01)], 1)[1]
    with torch.no_grad():
        train, test = (module(split.pixels / 255) for split in (many.train, many.test))
    penalty = 1 / (0.01 * len(train))
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=penalty, tol=1e-8))
    scores = reference.fit(train, many.train.labels).decision_function(test)
    top4, top5 = (top_k_accuracy_score(many.test.labels, scores, k=k) for k in (4, 5))
    assert top4 < top5 == pytest.approx(row["probe/top5_accuracy"])


def test_each_image_is_embedded_once_an_evaluation(data, monkeypatch):
    embedded, embed = [], features.embed
    monkeypatch.setattr(
        features, "embed", lambda *args: embedded.append(len(args[2])) or embed(*args)
    )
    logged(federation(data), [LinearProbe(labels=20), KNN(), EffectiveRank()], 1)
    assert sum(embedded) == 2 * 90


def test_a_low_temperature_concentrates_on_hard_negatives(data):
    hot, cold = (
        logged(federation(data, fedssl.SimCLR(t, **SMALL)), [TemperatureDynamics()], 1)[0]
        for t in (1000, 1e-4)
    )
    assert hot["temperature/entropy"] == pytest.approx(math.log(14), abs=1e-4)
    assert hot["temperature/hardest_share"] == pytest.approx(1 / 14, abs=1e-3)
    assert cold["temperature/hardest_share"] > 0.9


def test_methods_without_a_temperature_log_none(data):
    rounds = logged(federation(data, fedssl.SimSiam(**SMALL)), [TemperatureDynamics()], 1)
    assert not any(name.startswith("temperature") for row in rounds.values() for name in row)
    assert 0 < rounds[1]["train/spread"] < 1.1
