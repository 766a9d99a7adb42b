"""Several findings an image, and numbers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from grid import deploy, simulate
from helpers import asking, summary, table, write_classes
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score

import fedssl
from fedssl.classifier.fitted import Choices
from fedssl.classifier.ridge import PENALTIES
from fedssl.classifier.targets import TargetAnswerer, fit_targets
from fedssl.cli import main
from fedssl.data.images import Target

TARGETS = [Target("common"), Target("rare"), Target("size", True)]


def drawn(count):
    features = torch.randn(count, 12)
    noisy = features[:, :3] + 0.4 * torch.randn(count, 3)
    return features, torch.stack([noisy[:, 0] > 0, noisy[:, 1] > 1, 5 * noisy[:, 2]], dim=1)


def fitted(features, values, sites=1, **choices):
    parts = zip(features.chunk(sites), values.chunk(sites), strict=True)
    ask = asking([TargetAnswerer({"train": part}, TARGETS) for part in parts])
    return fit_targets(ask, TARGETS, Choices(**choices))


def test_each_column_is_the_ridge_regression_on_the_images_that_have_it():
    features, values = drawn(300)
    values[:100, 2] = values[200:, 0] = torch.nan
    outputs, inputs = (
        fitted(features, values, sites=3).head(features),
        F.normalize(features.double()),
    )
    for column, (ours, truths) in enumerate(zip(outputs.T, values.T, strict=True)):
        known = inputs[~truths.isnan()].numpy()
        ridge = RidgeCV(np.array(PENALTIES) * known.var(0).sum())
        theirs = ridge.fit(known, truths[~truths.isnan()].numpy()).predict(inputs.numpy())
        assert np.corrcoef(ours, theirs)[0, 1] == pytest.approx(1, abs=1e-7)
        if TARGETS[column].is_number:
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_findings_are_calibrated_and_found_as_often_as_asked():
    found, (features, values) = fitted(*drawn(3000), sensitivity=0.9), drawn(20_000)
    logits, truths = found.head(features)[:, :2], values[:, :2].double()
    torch.testing.assert_close(logits.sigmoid().mean(0), truths.mean(0), rtol=0, atol=0.015)
    recalls = ((logits + found.lean[:2] > 0) * truths).sum(0) / truths.sum(0)
    assert ((recalls > 0.87) & (recalls < 0.94)).all()


@pytest.mark.parametrize("rarity", ["alone in a finding", "one gap"])
def test_an_image_that_the_sums_would_single_out_is_in_none(rarity):
    features, values = drawn(200)
    if rarity == "one gap":
        values[0, 0] = torch.nan
    else:
        values[:, 1] = torch.arange(200) == 0
    torch.testing.assert_close(fitted(features, values).head, fitted(features[1:], values[1:]).head)


def write_findings(root, per_class, seed=0):
    """Images named by an id, as many published tables have them."""
    made, lines = write_classes(Path(f"made{seed}"), 3, per_class, seed=seed), ["id,top,low,place"]
    (root / "images").mkdir(parents=True)
    for id, file in enumerate(sorted(made.glob("*/*"))):
        place = int(file.parent.name[-1])
        lines.append(f"{id},{int(place == 0)},{int(place == 2)},{place + id % 2 / 4}")
        file.rename(root / f"images/{id}.png")
    (root / "labels.csv").write_text("\n".join(lines))


@pytest.mark.slow
def test_each_target_has_its_place_in_the_scores_the_predictions_and_onnx(train):
    import onnxruntime

    write_findings(Path("set"), 40)
    run = train("--data.source=set", "--data.targets=top,low,place", "--report=true")
    test = fedssl.ImageData("set", targets="top,low,place").test
    assert main(["predict", "run", "--data.source=set/images"]) == main(["export", "run"]) == 0
    rows = {Path(row["file"]).name: row for row in table("predictions.csv")}
    ours = np.array(
        [[rows[Path(n).name][k] for k in ("top", "low", "place")] for n in test.names], float
    )
    aurocs = roc_auc_score(test.values[:, :2], ours[:, :2])
    assert summary(run)["classifier/auroc"] == pytest.approx(aurocs, abs=0.02)
    error = np.abs(ours[:, 2] - test.values[:, 2].numpy()).mean()
    assert summary(run)["classifier/mean_error"] == pytest.approx(error, abs=1e-3)
    session = onnxruntime.InferenceSession(run / "export/classifier.onnx")
    (theirs,) = session.run(["probabilities"], {"images": (test.pixels / 255).numpy()})
    np.testing.assert_allclose(theirs, ours, atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["thresholds"]).keys() == {
        "top",
        "low",
    }
    assert "place" in (run / "report.html").read_text()


def test_a_masked_deployment_fits_the_targets_of_its_simulation(sites):
    for number, name in enumerate(("site1", "site10", "site2")):
        Path("sites", name).rename(name)
        write_findings(Path("sites", name), 12, seed=number)
    sites.nodes[10]["own_row"] = True
    flags = ["--classifier.enabled=true", "--secure_aggregation=true", "--rounds=1"]
    flags += ["--data.targets=top:finding,low:finding,place:number", "--data.classes=null"]
    runs = deploy(sites, *flags, "--clients_per_round=3"), simulate(*flags, "--clients_per_round=3")
    ours, theirs = (fedssl.load_classifier(run).state_dict() for run in runs)
    for name in ("weight", "bias", "lean"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-2, atol=1e-2)
    assert table(runs[0] / "sites.csv")[0]["federated:place"]
