"""`fedssl evaluate`, `embed` and `export`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
from helpers import identical, long, summary, write_classes
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision.transforms.functional import to_tensor

import fedssl
from fedssl.cli import main
from fedssl.evaluation.risk import risk_decomposition
from fedssl.models import Encoder, save_encoder


def test_the_risk_terms_match_scikit_learns_errors():
    x, y = make_classification(300, 30, n_informative=8, n_classes=3, random_state=0)

    def error(fitted, scored):
        solver = LogisticRegression(C=1 / (0.01 * len(y[fitted])), tol=1e-8, max_iter=1000)
        probe = make_pipeline(StandardScaler(), solver).fit(x[fitted], y[fitted])
        return 1 - probe.score(x[scored], y[scored])

    train, test = slice(200), slice(200, 300)
    errors = [0, 0.05, error(train, train), error(slice(160), slice(160, 200)), error(train, test)]
    parts = [(torch.tensor(x[rows]).float(), torch.tensor(y[rows])) for rows in (train, test)]
    terms = risk_decomposition(*parts, classes=3, l2=0.01, supervised_error=0.05)
    assert list(terms.values()) == pytest.approx(np.diff(errors), abs=1e-6)


@pytest.mark.slow
def test_evaluate_repeats_the_runs_probe_and_takes_other_data(train, image_folder, refused_command):
    run = train()
    assert main(["evaluate", str(run), "--out=own.json"]) == 0
    own = json.loads(Path("own.json").read_text())
    assert own["probe/accuracy"] == pytest.approx(summary(run)["probe/accuracy"])
    assert {"shots/1", "shots/10"} == {name for name in own if name.startswith("shots")}
    write_classes(Path("other"), classes=2, per_class=20, size=24)
    flags = ["--data.source=other", "--probe.labels=6", f"--supervised={run}", "--out=other.json"]
    assert main(["evaluate", str(run), *flags]) == 0
    assert json.loads(Path("other.json").read_text())["probe/labels"] == 6
    flat = f"--data.source={image_folder / 'class0'}"
    assert "needs labelled" in refused_command("evaluate", run, flat)


def test_embed_writes_each_files_own_features_in_each_format(train, image_folder):
    run = train()
    shutil.copytree(image_folder / "class1", "=new/=cmd")
    for suffix in ("npz", "csv", "parquet"):
        assert main(["embed", str(run), "--data.source", "=new", f"--out=f.{suffix}"]) == 0
    stored = np.load("f.npz")
    images = torch.stack([to_tensor(Image.open(name)) for name in stored["names"]])
    assert len(images) == 30
    expected = fedssl.load_encoder(run)(images).detach()
    np.testing.assert_allclose(stored["features"], expected, atol=1e-5)
    np.testing.assert_equal(pq.read_table("f.parquet")["features"].to_pylist(), stored["features"])
    first = list(csv.reader(Path("f.csv").read_text().splitlines()))[1]
    assert first[:3] == [f"'{stored['names'][0]}", "train", "'=cmd"]
    np.testing.assert_equal(np.array(first[3:], np.float32), stored["features"][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "norm", "size"),
    [("timm/test_resnet", "batch", 64), *long(("resnet18", "group", 32), ("cct", "group", 32))],
)
def test_exports_give_the_encoders_features_without_fedssl(architecture, norm, size):
    encoder, images = Encoder(architecture, norm, size).eval(), torch.rand(3, 3, size, size)
    save_encoder(encoder, "encoder.safetensors")
    assert main(["export", "encoder.safetensors"]) == 0
    session = onnxruntime.InferenceSession("export/encoder.onnx")
    (features,) = session.run(None, {"images": images.numpy()})
    np.testing.assert_allclose(features, encoder(images).detach(), atol=1e-4)
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["std"] == [1] * 3
    )
    assert Path("export/backbone.safetensors").exists() == (architecture != "cct")
    if architecture != "cct":
        with safe_open("export/backbone.safetensors", "pt") as file:
            steps, scope = json.loads(file.metadata()["preprocessing"]), {}
            exec(file.metadata()["model"], scope)
        scope["model"].load_state_dict(load_file("export/backbone.safetensors"))
        mean, std = (torch.tensor(steps[name]).view(3, 1, 1) for name in ("mean", "std"))
        theirs = scope["model"].eval()((images - mean) / std)
        torch.testing.assert_close(theirs, encoder(images), atol=1e-4, rtol=0)


def test_a_run_starts_from_an_exported_encoder(train):
    first = train(out="first") / "encoder.safetensors"
    second = train(f"--encoder={first}", "--lr=0", "--method=BYOL", "--seed=1")
    assert identical(load_file(first), load_file(second / "encoder.safetensors"))


@pytest.mark.slow
def test_evaluate_knows_the_runs_sites_and_notices_changed_images(train, capsys):
    for site in (1, 2):
        write_classes(Path(f"sites/{site}"), classes=3, per_class=10, seed=site)
    run = train("--data.source=sites", "--partition=Natural")
    capsys.readouterr()
    assert main(["evaluate", str(run), "--data.source=sites", "--shots=2", "--out=f.json"]) == 0
    figures = json.loads(Path("f.json").read_text())
    assert figures["probe/accuracy"] == pytest.approx(summary(run)["probe/accuracy"])
    assert "shots/2" in figures
    assert "Warning" not in capsys.readouterr().out
    Path("sites/1/class0/0.png").unlink()
    assert main(["evaluate", str(run)]) == 0
    assert "may have been trained on" in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_too_large_for_one_onnx_file_gets_its_weights_beside_it(train, monkeypatch):
    run = train("--classifier.enabled=false", "--rounds=1")
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
        assert main(["export", str(run), "--out=first"]) == 0
    assert (
        Path("first/encoder.onnx.data").stat().st_size > Path("first/encoder.onnx").stat().st_size
    )
    shutil.copytree("first", "moved")
    images = torch.rand(3, 3, 16, 16)
    (features,) = onnxruntime.InferenceSession("moved/encoder.onnx").run(
        None, {"images": images.numpy()}
    )
    np.testing.assert_allclose(features, fedssl.load_encoder(run)(images).detach(), atol=1e-4)
    assert main(["export", str(run), "--out=first"]) == 0
    assert {file.name for file in Path("first").iterdir()} == {"encoder.onnx", "preprocessing.json"}
