import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    blobs,
    identical,
    long,
    rows,
    saved_weights,
    state,
    summary,
    table,
    write_classes,
)
from hypothesis import given
from hypothesis import strategies as st
from in_memory import accuracy, fit_on, task_for
from sklearn.linear_model import Ridge
from torchmetrics.functional.classification import multiclass_calibration_error

import fedssl
from fedssl.callbacks.head_fitter import HeadFitter
from fedssl.cli import main
from fedssl.data.sources import walking
from fedssl.evaluation import fit_probe
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.ridge import PENALTIES
from fedssl.heads.scoring import metrics_of

PLAIN = task_for(balanced=False)


@given(st.sampled_from([9, 40, 400]), st.integers(0, 99))
def test_sites_with_one_class_or_none_get_the_pooled_head(count, seed):
    splits = {"train": blobs(count, seed=seed), "val": blobs(120, seed=100), "test": blobs(50)}
    parts = [{k: (x[y == site], y[y == site]) for k, (x, y) in splits.items()} for site in range(6)]
    pooled, skewed = fit_on(PLAIN, splits), fit_on(PLAIN, *parts)
    torch.testing.assert_close(skewed.head, pooled.head, rtol=1e-4, atol=1e-4)
    assert metrics_of(skewed, PLAIN) == pytest.approx(metrics_of(pooled, PLAIN))


def test_the_head_and_its_left_out_losses_are_those_of_ridge_regression():
    features, labels = blobs(30)
    inputs, targets = F.normalize(features.double()).numpy(), np.eye(4)[labels]
    head = fit_on(PLAIN, {"train": (features, labels)}, transcript=(asked := [])).head
    penalties = np.array(PENALTIES) * inputs.var(axis=0).sum()
    (found,) = (sums["losses"] for query, _, sums in asked if query == "left_out")
    for penalty, losses in zip(penalties, found, strict=True):
        fits = (
            Ridge(penalty).fit(np.delete(inputs, k, 0), np.delete(targets, k, 0)) for k in range(30)
        )
        outputs = np.concatenate([fit.predict(inputs[[k]]) for k, fit in enumerate(fits)])
        expected = F.cross_entropy(torch.from_numpy(outputs), labels, reduction="sum")
        assert losses[0].item() == pytest.approx(expected.item(), rel=1e-5)
    logits = head(features).numpy()
    fits = [Ridge(penalty).fit(inputs, targets).predict(inputs) for penalty in penalties]
    assert sum(np.allclose(logits / logits[0, 0], fit / fit[0, 0]) for fit in fits) == 1


@pytest.mark.parametrize("count", [100, 3000])
def test_it_is_as_accurate_as_the_probe_and_calibrated(count):
    splits = {"train": blobs(count), "val": blobs(500, seed=1), "test": blobs(5000, seed=2)}
    fitted, (features, labels) = fit_on(PLAIN, splits), splits["test"]
    scores, probe = metrics_of(fitted, PLAIN), fit_probe(*splits["train"], 4, 1e-3)
    assert scores["accuracy"] > (probe(features).argmax(1) == labels).double().mean() - 0.01
    error = multiclass_calibration_error(fitted.head(features).softmax(1), labels, 4, n_bins=10)
    assert scores["calibration_error"] == pytest.approx(error.item(), abs=1e-5)
    assert error < 0.05


@pytest.mark.parametrize("is_gated", [False, True])
def test_the_logistic_head_takes_over_where_ridge_regression_masks_a_class(is_gated):
    def in_a_row(count):
        labels = torch.arange(count) % 3
        places = labels + 0.2 * torch.randn(count) - 1
        return torch.stack([places, torch.ones(count) * 300], 1), labels

    def accuracy_with(steps):
        task = task_for(3, balanced=False, steps=steps, is_gated=is_gated)
        fitted = fit_on(task, splits, ledgers=Ledgers() if is_gated else None)
        return accuracy(fitted, *splits["test"])

    splits = {name: in_a_row(600) for name in ("train", "val", "test")}
    assert accuracy_with(steps=30) > 0.97
    assert accuracy_with(steps=0) < 0.95


def test_a_class_without_labels_is_never_predicted():
    (features, labels), task = blobs(60), task_for(min_classes=1)
    assert fit_on(task, {"train": (features[:0], labels[:0])}) is None
    for known in (labels > 0, labels == 2):
        head = fit_on(task, {"train": (features[known], labels[known])}).head
        assert set(head(features).argmax(1).tolist()) == set(labels[known].tolist())


def test_a_class_with_a_single_label_is_fitted():
    features, labels = blobs(60, classes=3)
    features[0], labels[0] = 30 * torch.eye(12)[0], 3
    fitted = fit_on(task_for(), {"train": (features, labels)})
    assert fitted.head(features[:1] + 0.1 * torch.randn(12)).argmax() == 3


def test_the_file_is_the_model_that_was_scored_in_every_command(train, data, image_folder, capsys):
    run = train("--adapter=LoRA", "--norm=batch")
    classifier = fedssl.load_classifier(run)
    _, guesses = classifier(data.test.pixels / 255).max(1)
    confidence = classifier.predict(data.test.pixels / 255).probabilities[range(18), guesses]
    accuracy = (guesses == data.test.labels).double().mean()
    assert summary(run)["classifier/accuracy"] == pytest.approx(accuracy.item())
    assert classifier.classes == ["class0", "class1", "class2"]

    assert main(["predict", "run", f"--data.source={image_folder}"]) == 0
    predicted = {row["file"]: row for row in table("predictions.csv")}
    assert len(predicted) == 90
    for name, guess, share in zip(data.test.names, guesses, confidence.tolist(), strict=True):
        assert predicted[name]["label"] == f"class{guess}"
        assert float(predicted[name]["confidence"]) == pytest.approx(share, abs=1e-4)

    assert main(["evaluate", "run", "--shots=1", "--out=scores.json"]) == 0
    scores = json.loads(Path("scores.json").read_text())["by_class"]
    counts = torch.bincount(3 * data.test.labels + guesses, minlength=9).view(3, 3)
    assert scores["confusion"] == counts.tolist()
    assert scores["recall"] == pytest.approx((counts.diag() / counts.sum(1)).tolist())
    assert "The run's classifier is right" in capsys.readouterr().out


@pytest.mark.slow
def test_the_classifier_is_exported_as_onnx(train, data):
    import onnxruntime

    run, images = train("--encoder=tiny_cnn", "--adapter=Frozen"), data.test.pixels / 255
    assert main(["export", "run/classifier.safetensors"]) == 0
    session = onnxruntime.InferenceSession(run / "export/classifier.onnx")
    (logits,) = session.run(["logits"], {"images": images.numpy()})
    np.testing.assert_allclose(logits, fedssl.load_classifier(run)(images).detach(), atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == data.classes


def test_predicting_names_what_it_cannot_read_and_goes_on(train, capsys, refused_command):
    train("--rounds=1", "--encoder=tiny_cnn", "--data.channels=1")
    write_classes(Path("=new"), classes=1, per_class=3, size=40)
    Path("=new/torn.jpg").write_bytes(b"torn")
    Path("=new/class0/back").symlink_to("..")
    assert main(["predict", "run", "--data.source", "=new", "--out=deep/out.csv"]) == 0
    assert [row["file"] for row in table("deep/out.csv")] == [
        f"'=new/class0/{number}.png" for number in range(3)
    ]
    assert "cannot decode =new/torn.jpg" in capsys.readouterr().err
    Path("list.csv").write_text("path\n=new/class0/0.png\n=new/class0/1.png\n")
    for source, count in {"list.csv": 2, "=new/class0/0.png": 1}.items():
        assert main(["predict", "run", "--data.source", source]) == 0
        assert len(table("predictions.csv")) == count
    assert "give --data.source" in refused_command("predict", "run")
    assert "no classifier" in refused_command("predict", "run/encoder.safetensors")
    assert "not the source" in refused_command(
        "predict", "run", "--data.source=list.csv", "--out=list.csv"
    )


def test_a_folder_is_listed_in_flat_memory(monkeypatch):
    monkeypatch.setattr(walking, "_MOST_SORTED", 50)
    for number in range(4000):
        Path(f"{number}.png").touch()
    tracemalloc.start()
    count = sum(1 for _ in walking.each_image(walking.Tree(Path())))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < 4000 * 20


def test_under_privacy_there_is_no_classifier_and_no_choice(train, refused_command):
    run = train("--privacy.noise_multiplier=1", "--rounds=1")
    assert not (run / "best").exists()
    assert "without --privacy" in refused_command("predict", run, "--data.source=.")


class Scripted(fedssl.callbacks.Measure):
    def measure(self, snapshot):
        return {"mine/score": [2, 5, 3, 4][snapshot.round], "mine/error": snapshot.round}


def test_the_best_round_is_kept_across_a_resume(train, capsys):
    flags = ["--callbacks+=test_classifier.Scripted", "--eval_every=1", "--rounds=3"]
    run = train(*flags, "--keep_best=mine/score", "--stop_after=1")
    first = state(fedssl.load_classifier(run))
    assert main(["train", "--resume=run"]) == 0
    assert identical(state(fedssl.load_classifier(run / "best")), first)
    assert not identical(state(fedssl.load_classifier(run)), first)
    assert "best/ holds round 1, where mine/score was 5" in capsys.readouterr().out
    run = train(*flags, "--keep_best=mine/error", out="start")
    assert json.loads((run / "best/choice.json").read_text())["round"] == 0


def test_a_run_that_a_callback_stops_ends_with_the_scores_of_what_it_ships(train, monkeypatch):
    flags = [f"--encoder={train('--rounds=1', out='start')}", "--lr=0", "--eval_every=1"]
    flags += ["--callbacks+=EarlyStopping", "--callbacks.monitor=round", "--callbacks.patience=1"]
    asked, fit = [], HeadFitter.fit
    monkeypatch.setattr(HeadFitter, "fit", lambda *args: asked.append(args[5].done) or fit(*args))
    ended = rows(train(*flags, "--rounds=9"))
    assert asked == [0, 1, 2]
    assert [row["round"] for row in ended if "classifier/adapted_accuracy" in row] == [2]


def test_a_small_validation_set_and_an_unknown_metric_are_named(train, tiny, refused, capsys):
    assert summary(train("--rounds=1", out="all"))["classifier/val_images"] == 65 + 7
    assert "where classifier/cv_loss was" in capsys.readouterr().out
    train("--rounds=1", "--keep_best=probe/val_accuracy")
    assert "too small to choose a round by: with" in capsys.readouterr().out
    assert "did you mean probe/val_accuracy" in refused(*tiny, "--keep_best=probe/val_acuracy")
    assert not (train("--rounds=1", "--keep_best=null", out="none") / "best").exists()


@pytest.fixture
def sites():
    for number in (1, 2):
        write_classes(Path(f"sites/<b>{number}"), classes=3, per_class=20, seed=number)
    write_classes(Path("flat"), classes=1, per_class=9)
    Path("flat/class0").rename("sites/bare")
    return ["--partition=Natural", "--encoder=tiny_cnn", "--clients_per_round=3", "--server=FedAvg"]


def test_each_column_of_the_site_table_is_a_run_that_a_site_could_make(train, sites):
    run = train(*sites, "--data.source=sites", "--classifier.alone=true", "--report=true")
    first, _, bare = table(run / "sites.csv")
    assert (first["site"], first["images"], first["test_images"]) == ("<b>1", "43", "12")
    assert (bare["labels"], bare["alone"]) == ("0", "")
    assert float(first["alone_low"]) < float(first["alone"]) <= float(first["alone_high"])
    page = (run / "report.html").read_text()
    assert page.index("&lt;b&gt;1") < page.index('id="headline"') < page.index('id="mistakes"')

    shutil.copytree("sites/<b>1", "one/<b>1")
    own = train(*sites, "--data.source=one", "--clients_per_round=1", out="own")
    scores = [row["classifier/accuracy"] for row in rows(own) if "classifier/accuracy" in row]
    assert [float(first[kind]) for kind in ("untouched", "alone")] == pytest.approx(
        scores, abs=1e-5
    )
    test = fedssl.ImageData("one", sites=True).test
    right = fedssl.load_classifier(run)(test.pixels / 255).argmax(1) == test.labels
    assert float(first["federated"]) == pytest.approx(right.double().mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--method=BYOL --adapter=LoRA",
        *long(
            "--method=ISogCLR --method.user_verification=1 --method.user_vectors=cohort",
            "--method=SharedSpectral --algorithm=FedSC",
        ),
    ],
)
def test_training_alone_changes_nothing_and_survives_a_resume(train, sites, flags):
    flags = [*sites, "--data.source=sites", "--data.limit=16", *flags.split()]
    whole = train(*flags, "--classifier.alone=true", "--rounds=2", out="whole")
    train(*flags, "--classifier.alone=true", "--stop_after=1")
    assert main(["train", "--resume=run"]) == 0
    assert identical(saved_weights("run"), saved_weights(whole))
    assert table("run/sites.csv") == table(whole / "sites.csv")


def test_a_resumed_run_on_a_frozen_encoder_has_the_same_table(train, sites):
    flags = [*sites, "--data.source=sites", "--adapter=Frozen", "--secure_aggregation=true"]
    flags.append(f"--encoder={train('--rounds=1', out='start')}")
    whole, run = train(*flags, out="whole"), train(*flags, "--stop_after=1")
    assert main(["train", "--resume=run"]) == 0
    assert table(run / "sites.csv") == table(whole / "sites.csv")
