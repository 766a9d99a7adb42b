"""One answer for a group of images."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import summary, table
from in_memory import dealt, fit_on
from shapes import FROZEN, write_parts, write_patient_sites, write_slide
from sklearn.metrics import roc_auc_score

from fedssl import ImageData, UsageError
from fedssl.cli import main
from fedssl.data.images import Target
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.scoring import metrics_of
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.tasks import Groups
from fedssl.models.classifier import attention_pool

WIDTH, IMAGES = 24, 12
CLASSES = Outputs(["well", "ill"])


def task_of(outputs=CLASSES, **settings):
    return Groups().bind(outputs, Settings(**settings))


def patients(count, first=0):
    """Every other patient is ill, which shows in their first image alone."""
    groups = torch.arange(count).repeat_interleave(IMAGES)
    features = torch.randn(len(groups), WIDTH) + 0.3 * torch.randn(count, WIDTH)[groups]
    features[:: 2 * IMAGES, :4] += 4
    return features, 1 - groups % 2, groups + first


def pooled(fitted, images, sharpness=None):
    sharpness = fitted.extras["sharpness"] if sharpness is None else sharpness
    return attention_pool(fitted.head(images[0]), sharpness, images[2] - images[2][0])


def test_attention_finds_a_finding_in_one_image_of_twelve_where_the_mean_does_not(monkeypatch):
    splits = {"train": patients(60), "test": (test := patients(200, 999))}
    fitted = fit_on(task := task_of(), *dealt(splits, 3))
    metrics, (logits, attention) = metrics_of(fitted, task), pooled(fitted, test)
    assert (metrics["images"], metrics["val_images"]) == (200, 60)
    assert metrics["auroc"] == pytest.approx(
        roc_auc_score(test[1][::IMAGES], logits.diff()), abs=0.01
    )
    assert metrics["accuracy"] > 0.9
    assert metrics["calibration_error"] < 0.1
    assert (attention[:, 1].view(-1, IMAGES)[::2].argmax(1) == 0).float().mean() > 0.9
    monkeypatch.setattr("fedssl.heads.tasks.groups._SHARPNESSES", (0.0,))
    assert metrics_of(fit_on(task, splits), task)["accuracy"] < 0.8


def test_left_out_scores_do_not_flatter_labels_that_mean_nothing():
    found = []
    for _ in range(4):
        features, labels, groups = patients(40)
        fitted = fit_on(task := task_of(), {"train": (torch.randn_like(features), labels, groups)})
        found.append(metrics_of(fitted, task)["val_auroc"])
    assert sum(found) / 4 < 0.65


def test_findings_and_numbers_each_get_their_own_pooling_and_cells_may_be_empty():
    def chart(count, first=0):
        features, labels, groups = patients(count, first)
        ages = 60 + 10 * torch.randn(count).repeat_interleave(IMAGES)
        features[:, 9] += (ages - 60) / 10
        return features, torch.stack([labels, ages.where(groups % 5 > 0, torch.nan)], 1), groups

    task = task_of(Outputs(targets=[Target("ill"), Target("age", True)]))
    metrics = metrics_of(fit_on(task, {"train": chart(80), "test": chart(100, 999)}), task)
    assert metrics["auroc"] > 0.95
    assert metrics["mean_error"] < 5


def test_the_wanted_share_of_the_ill_is_found():
    features, labels, groups = patients(200)
    train = features + 2 * torch.randn_like(features), labels, groups
    fitted = fit_on(task_of(sensitivity=0.95), {"train": train})
    assert fitted.tallies["cv/confusion"][1, 1] >= 95


def test_a_group_with_two_classes_is_refused():
    features, labels, groups = patients(6)
    labels[0] = 0
    with pytest.raises(UsageError, match="1 groups have images of several classes"):
        fit_on(task_of(), {"train": (features, labels, groups)})


def gated_run(train, ledgers):
    transcript = []
    fitted = fit_on(
        task_of(is_gated=True), *dealt({"train": train}, 3), ledgers=ledgers, transcript=transcript
    )
    return (
        fitted,
        [sums["cross_products"] for _, _, sums in transcript if "cross_products" in sums],
        transcript,
    )


def test_behind_the_gate_one_more_patient_changes_no_sum_and_it_still_learns():
    train, ledgers = patients(61), Ledgers()
    runs = [gated_run(tuple(each[train[2] < n] for each in train), ledgers) for n in (9, 60, 61)]
    assert runs[0][:2] == (None, [])
    torch.testing.assert_close(runs[1][1], runs[2][1], rtol=0, atol=0)
    # The spans of two Gram matrices of pooled features could meet in one patient.
    assert sum("gram" in sums for _, _, sums in runs[1][2]) == 1
    test = patients(100)
    assert roc_auc_score(test[1][::IMAGES], pooled(runs[1][0], test)[0].diff()) > 0.9


def test_behind_the_gate_the_only_patient_with_several_images_gets_no_attention():
    features, labels, groups = patients(20)
    is_kept = (groups == 0) | (torch.arange(len(groups)) % IMAGES == 0)
    fitted, crosses, _ = gated_run((features[is_kept], labels[is_kept], groups[is_kept]), Ledgers())
    assert not fitted.extras["sharpness"].any()
    (only_stage,) = crosses
    assert len(only_stage) == 3  # one variant for each penalty, and none for a sharpness


def test_the_only_ill_patient_keeps_their_features():
    likenesses = []
    for _ in range(4):
        groups = torch.arange(30).repeat_interleave(2)
        features = torch.randn(30, 96)[groups] + 0.3 * torch.randn(60, 96)
        _, crosses, transcript = gated_run((features, (groups == 0).long(), groups), Ledgers())
        axes = next(asked["eigenvectors"] for _, asked, _ in transcript if "eigenvectors" in asked)
        guesses = torch.cat(crosses)[:, 1, :-1] @ axes.T
        likenesses.append(F.cosine_similarity(guesses, features[:2].mean(0)).abs().max())
    assert sum(likenesses) / 4 < 0.8


def test_a_run_scores_patients_and_predict_names_the_image_that_counted_most():
    write_patient_sites()
    flags = ["--task=groups", "--data.group=folder", "--data.source=sites", "--out=run"]
    assert main(["train", *FROZEN, *flags]) == 0
    assert summary("run")["classifier/images"] == 12
    assert summary("run")["classifier/accuracy"] > 0.9
    assert float(table("run/sites.csv")[0]["federated"]) >= 0.75
    assert main(["predict", "run", "--data.source=sites/site0/test", "--per=group"]) == 0
    rows = table("predictions.csv")
    assert [(row["label"], row["images"]) for row in rows] == [("ill", "4")] * 2 + [
        ("well", "4")
    ] * 2
    assert rows[0]["counted_most"].startswith("sites/site0/test/ill/p009/1.png|")
    Path("sites/site0/test/ill/p009/visit").mkdir()
    Path("sites/site0/test/ill/p009/0.png").rename("sites/site0/test/ill/p009/visit/0.png")
    assert main(["predict", "run", "--data.source=sites", "--per=group"]) == 0
    assert [row["images"] for row in table("predictions.csv")] == ["4"] * 36


def test_a_head_of_images_answers_for_the_groups_of_any_layout(train, refused_command):
    run = train("--adapter=Frozen", "--rounds=1")
    for folder in ("test/anna", "test/bob", "val"):
        write_parts(f"new/{folder}", 2, len(folder))
    Path("new/t.csv").write_text("file,who\n9-0.png,x\n8-1.png,x\n")

    def predicted(*flags):
        assert main(["predict", str(run), "--data.source=new", "--probabilities", *flags]) == 0
        return table("predictions.csv")

    images, groups = predicted(), predicted("--per=group")
    assert [row["group"] for row in groups] == ["new/test/anna", "new/test/bob", "new/val"]
    logs = [
        [math.log(float(row[f"p_class{k}"])) for k in range(3)] for row in (*images[:2], groups[0])
    ]
    first, second, both = torch.tensor(logs)
    torch.testing.assert_close(both, ((first + second) / 2).log_softmax(0), atol=0.02, rtol=0)
    by_column = predicted("--per=group", "--data.group=who")
    assert (len(by_column), by_column[0]["group"], by_column[0]["images"]) == (5, "x", "2")
    assert "--maps is for" in refused_command("predict", run, "--data.source=new", "--maps=maps")


def test_a_table_labels_a_patients_whole_folder():
    write_patient_sites(train=2, test=0, images=2)
    Path("t.csv").write_text("id,stage\np000,early\nill/p001/,late\n")
    data = ImageData("sites/site0/train", labels="t.csv", val_fraction=0, test_fraction=0)
    found = {
        name.split("/")[-2]: label
        for name, label in zip(data.train.names, data.train.labels, strict=True)
    }
    assert found == {"p000": 0, "p001": 1}


def test_slides_are_fitted_as_groups_and_predict_says_where_to_look():
    def write(path, is_ill, seed):
        tissue = {(0, 0, 256, 256): (210, 120, 170), (512, 256, 640, 384): (210, 120, 170)}
        write_slide(path, tissue | ({(512, 256, 640, 384): (90, 80, 190)} if is_ill else {}), seed)

    for seed in range(6):
        write(f"sites/a/{('well', 'ill')[seed % 2]}/{seed}.svs", seed % 2, seed)
    write("new/x.svs", True, 9)
    flags = ["--data.source=sites", "--data.tile=128", "--data.test_fraction=0", "--out=run"]
    assert main(["train", *(f for f in FROZEN if "group" not in f), *flags]) == 0
    assert summary("run")["classifier/val_images"] == 6
    assert main(["predict", "run", "--data.source=new/x.svs", "--per=group"]) == 0
    (row,) = table("predictions.csv")
    assert (row["group"], row["label"], row["images"]) == ("new/x.svs", "ill", "5")
    assert row["counted_most"].startswith("new/x.svs#5 at 512,256|")
