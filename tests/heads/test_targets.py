"""Several findings an image, and numbers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from grid import deploy, simulate
from helpers import summary, table, write_classes
from in_memory import dealt, fit_on, task_for
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score

import fedssl
from fedssl.cli import main
from fedssl.data.images import Target
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.ridge import PENALTIES
from fedssl.heads.scoring import metrics_of

TARGETS = [Target("common"), Target("rare"), Target("size", True)]


def drawn(count):
    features = torch.randn(count, 12)
    noisy = features[:, :3] + 0.4 * torch.randn(count, 3)
    return features, torch.stack([noisy[:, 0] > 0, noisy[:, 1] > 1, 5 * noisy[:, 2]], dim=1)


def fitted(features, values, sites=1, **choices):
    return fit_on(task_for(TARGETS, **choices), *dealt({"train": (features, values)}, sites))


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
    recalls = ((logits + found.threshold_offset[:2] > 0) * truths).sum(0) / truths.sum(0)
    assert ((recalls > 0.87) & (recalls < 0.94)).all()


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("share", [0.15, 0.2])
def test_every_label_of_many_findings_on_few_images_is_fitted(share, is_gated):
    def drawn_from(count):
        values = (torch.rand(count, 14) < share).float()
        values[range(14), range(14)] = 1
        return values @ directions + 0.1 * torch.randn(count, 64) + 1, values

    directions = torch.randn(14, 64)
    task = task_for([Target(f"f{k}") for k in range(14)], is_gated=is_gated)
    found = fit_on(task, {"train": drawn_from(50)}, ledgers=Ledgers() if is_gated else None)
    assert found.tallies["cv/assessed"].tolist() == [50] * 14
    features, values = drawn_from(500)
    assert roc_auc_score(values, found.head(features)) > (0.9 if is_gated else 0.99)


def test_scattered_empty_cells_share_one_decomposition_and_leave_the_numbers_their_size():
    def drawn_from(count):
        features = F.normalize(torch.randn(count, 12))
        return features, 50 + features @ mixing + 0.1 * torch.randn(count, 30)

    mixing, task = torch.randn(12, 30), task_for([Target(f"n{k}", True) for k in range(30)])
    features, values = drawn_from(1000)
    values[torch.rand(1000, 30) < 0.4] = torch.nan
    found = fit_on(task, {"train": (features, values)}, transcript=(asked := []))
    assert [query for query, _, _ in asked].count("moments") == 1
    features, values = drawn_from(2000)
    error = (found.head(features) - values).abs().mean().item()
    assert error < 0.15  # the noise alone gives 0.08, and outputs that stayed shrunk 0.33
    assert metrics_of(found, task)["val_mean_error"] == pytest.approx(error, abs=0.01)


def test_a_finding_that_one_site_never_has_gets_no_score_there(train):
    for number in (1, 2):
        write_findings(Path(f"sites/s{number}"), 20, seed=number)
    (path := Path("sites/s2/labels.csv")).write_text(
        re.sub(r"\n(\d+),1,", r"\n\1,0,", path.read_text())
    )
    run = train("--data.source=sites", "--partition=Natural", "--data.targets=top,low")
    first, second = table(run / "sites.csv")
    assert (bool(first["federated:top"]), bool(second["federated:top"])) == (True, False)
    assert second["federated:low"]


def write_findings(root, per_class, seed=0, unit=1):
    """Images named by an id, as many published tables have them."""
    made, lines = write_classes(Path(f"made{seed}"), 3, per_class, seed=seed), ["id,top,low,place"]
    (root / "images").mkdir(parents=True)
    for id, file in enumerate(sorted(made.glob("*/*"))):
        place = int(file.parent.name[-1])
        lines.append(f"{id},{int(place == 0)},{int(place == 2)},{unit * (place + id % 2 / 4)}")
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
    scores = (run / "report.html").read_text().partition('id="scores"')[2].partition("</table>")[0]
    assert re.search(rf">place<.*>{summary(run)['classifier/mean_error']:.4g}<", scores)


def test_a_masked_deployment_fits_the_targets_of_its_simulation(sites):
    for number, name in enumerate(("site1", "site10", "site2")):
        Path("sites", name).rename(name)
        write_findings(Path("sites", name), 12, seed=number, unit=100_000)  # as large as prices
    sites.nodes[10]["own_row"] = True
    flags = ["--classifier.enabled=true", "--secure_aggregation=true", "--rounds=1"]
    flags += ["--data.targets=top:finding,low:finding,place:number", "--data.classes=null"]
    runs = deploy(sites, *flags, "--clients_per_round=3"), simulate(*flags, "--clients_per_round=3")
    ours, theirs = (fedssl.load_classifier(run).state_dict() for run in runs)
    for name in ("weight", "bias", "lean"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=1e-2, atol=1e-2)
    assert table(runs[0] / "sites.csv")[0]["federated:place"]
