"""`fedssl evaluate` over many runs: transfer, fine-tuning and personalised scores."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import identical, rows, state, write_classes
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedssl
from fedssl.cli import main
from fedssl.data import Assignment
from fedssl.evaluation import embed, fit_probe
from fedssl.evaluation.finetuning import FineTuning
from fedssl.evaluation.personalised import ClientTask
from fedssl.storage import RunRecord

pytestmark = pytest.mark.slow


def evaluate(*arguments):
    assert main(["evaluate", *map(str, arguments), "--shots=2", "--out=figures.json"]) == 0
    return json.loads(Path("figures.json").read_text())


def test_the_untrained_encoder_is_the_runs_round_0(train):
    run = train("--seed=3")
    figures, start = evaluate(run), rows(run)[0]
    for metric in ("probe/accuracy", "rank/effective"):
        assert figures[f"untrained/{metric}"] == pytest.approx(start[metric], rel=1e-5)


def test_many_runs_are_evaluated_once_and_compared_beside_the_untrained(train, capsys):
    runs = [train(f"--seed={seed}", out=f"runs/{seed}") for seed in (0, 1)]
    write_classes(Path("other"), classes=2, per_class=20, size=24)
    figures = evaluate("runs", "--data.source=other", "--finetune=1")
    written = (runs[0] / "evaluations.json").stat().st_mtime_ns
    assert evaluate("runs", "--data.source=other", "--finetune=1") == figures
    assert (runs[0] / "evaluations.json").stat().st_mtime_ns == written

    metrics = ["--metric=other/finetune/accuracy", "--also=other/shots/2"]
    capsys.readouterr()
    assert main(["compare", "runs", *metrics, "--format=csv"]) == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    for column, name in {
        "mean": "finetune/accuracy",
        "round_0": "untrained/finetune/accuracy",
        "other/shots/2 round_0": "untrained/shots/2",
    }.items():
        assert float(row[column]) == pytest.approx(np.mean([f[name] for f in figures.values()]))
    evaluate(runs[1], "--data.source=other", "--finetune=2")
    assert main(["compare", "runs", *metrics, "--brief"]) == 0
    said = capsys.readouterr().out
    assert "\nUntrained " in said
    assert "other/finetune/accuracy was evaluated with different settings" in said

    assert main(["train", f"--resume={runs[0]}", "--rounds=3"]) == 0
    assert not RunRecord(runs[0]).evaluated


def test_fine_tuning_learns_what_the_frozen_features_do_not_show(data):
    encoder = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 4))
    before, train = state(encoder), data.train
    probe = fit_probe(embed(encoder, train.pixels), train.labels, 3, 0.1)
    tuning = FineTuning(60, 1e-3, fedssl.Views(crop_min=1.0, jitter=0.0, grey=0.0))
    model = tuning.fit(encoder, probe, train.pixels, np.arange(len(train)), train.labels)
    logits = probe(embed(encoder, data.test.pixels)), embed(model, data.test.pixels)
    frozen, tuned = ((each.argmax(1) == data.test.labels).float().mean() for each in logits)
    assert frozen < 0.8 < 0.9 < tuned
    assert identical(state(encoder), before)


@pytest.mark.parametrize("algorithm", ["Average", "Alone"])
def test_personalised_scores_each_clients_own_encoder_and_head(algorithm, train, data):
    flags = ["--partition=LabelSkew", "--partition.alpha=2", "--clients_per_round=4", "--lr=1"]
    run = train(f"--algorithm={algorithm}", *flags)
    scores = []
    for client, held in enumerate(fedssl.LabelSkew(alpha=2, clients=4)(data.train, 0).members):
        own = run / f"encoders/client{client}.safetensors"
        encoder, labels = fedssl.load_encoder(own if own.exists() else run), data.train.labels[held]
        # With two classes scikit-learn fits one vector where the probe fits two opposite ones.
        strength = (2 if len(labels.unique()) == 2 else 1) / len(held)
        head = make_pipeline(StandardScaler(), LogisticRegression(C=strength, tol=1e-8))
        head = head if len(labels.unique()) > 1 else DummyClassifier()
        head.fit(embed(encoder, data.train.pixels[held]).double(), labels)
        right = head.predict(embed(encoder, data.test.pixels).double()) == data.test.labels.numpy()
        scores.append(np.mean([right[data.test.labels == label].mean() for label in labels]))
    figures = evaluate(run, "--personalised", "--probe.l2=1", "--finetune=1")
    assert figures["personalised/accuracy"] == pytest.approx(np.mean(scores))
    assert figures["personalised/worst_tenth"] == pytest.approx(min(scores))
    assert "untrained/personalised/finetuned_accuracy" in figures


def test_a_client_is_tested_at_its_own_angles_and_on_its_own_site(data):
    everything = [np.arange(len(data.train))]
    task = ClientTask.of(0, data, Assignment(everything, np.full(len(data.train), 180.0)))
    assert torch.equal(task.test_pixels, data.test.pixels.flip(2, 3))
    for site in (1, 2):
        write_classes(Path(f"sites/{site}"), classes=2, per_class=10, seed=site)
    sites = fedssl.ImageData("sites", sites=True)
    task = ClientTask.of(1, sites, fedssl.Natural()(sites.train, 0))
    assert torch.equal(task.test_pixels, sites.test.pixels[sites.test.sites == 1])
    assert (task.test.weights == 1).all()


def test_mistakes_get_one_line(train, refused_command):
    run = train()
    write_classes(Path("other"), classes=2, per_class=20)
    assert "its own data" in refused_command(
        "evaluate", run, "--personalised", "--data.source=other"
    )
    assert "they held" in refused_command("evaluate", run, "--personalised", "--data.limit=30")
    assert "--finetune" in refused_command("evaluate", run, "--finetune=-1")
    assert "holds no run" in refused_command("evaluate", "other")
    (run / "evaluations.json").write_text('{"format_version": 2}')
    assert "upgrade fedssl" in refused_command("evaluate", run)
    (run / "evaluations.json").write_text('{"format_version": 1, "probe": 3}')
    assert "delete it" in refused_command("compare", run)


def test_shares_of_the_labels_get_a_probe_and_fine_tuning_and_all_are_kept(train, data):
    run = train()
    figures = evaluate(run, "--labels=10%,0.5,9", "--finetune=1")
    assert [figures[f"{name}/probe/labels"] for name in ("10%", "50%", "9")] == [6, 32, 9]
    assert data.train.labels[:6].bincount().tolist() == [2, 2, 2]
    encoder = fedssl.load_encoder(run)
    oracle = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (32 * 1e-3), tol=1e-8))
    oracle.fit(embed(encoder, data.train.pixels[:32]), data.train.labels[:32])
    expected = oracle.score(embed(encoder, data.test.pixels), data.test.labels)
    assert figures["50%/probe/accuracy"] == pytest.approx(expected)
    alone = evaluate(run, "--probe.labels=0.5", "--finetune=1")
    assert (alone["probe/labels"], alone["finetune/accuracy"]) == (
        32,
        figures["50%/finetune/accuracy"],
    )
    kept = {f"{n}/{kind}/accuracy" for n in ("10%", "50%", "9") for kind in ("probe", "finetune")}
    assert {name: RunRecord(run).results[name] for name in kept}.items() <= figures.items()


def test_a_run_takes_a_share_of_the_labels_too(train, refused_command):
    last = rows(run := train("--probe.labels=0.2", "--knn.k=0"))[-1]
    assert (last["probe/labels"], "knn/accuracy" in last) == (13, False)
    counted = rows(train("--probe.labels=13", out="counted"))[-1]
    assert last["classifier/calibration_error"] == counted["classifier/calibration_error"]
    assert "knn/accuracy" in evaluate(run)
    for amount in ("0", "200%", "some"):
        assert "--labels" in refused_command("evaluate", run, f"--labels={amount}")
