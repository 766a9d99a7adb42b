import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import summary, table
from in_memory import dealt
from patch_sites import fit_patches
from PIL import Image
from shapes import FROZEN, part, save, write_defect_sites, write_parts
from sklearn.metrics import roc_auc_score

from fedssl.cli import main
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.scoring import metrics_of
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.tasks import Defects
from fedssl.heads.tasks.defects import _LOG_SCORE_EDGES
from fedssl.models.detector import image_score, squared_distances

WIDTH = 12


def task_of(is_gated=False, sensitivity=None, **options):
    settings = Settings(is_gated=is_gated, sensitivity=sensitivity)
    return Defects(**options).bind(Outputs(["good", "defect"], has_good_class=True), settings)


def parts(count, flaw=0.0, images=1, first=0):
    """Patches are of two materials, each of which varies in its own half of the features."""
    groups = torch.arange(count).repeat_interleave(images)
    material = torch.randint(2, (len(groups), 16, 1))
    is_free = (torch.arange(WIDTH) % 2 == material).float()
    tokens = torch.randn(count, 16, WIDTH)[groups] * (0.1 + is_free) + 3 * material
    tokens[:, 0] += flaw * torch.randn(len(groups), WIDTH) * (1 - is_free[:, 0])
    return tokens, torch.full_like(groups, flaw > 0), groups + first


def scores(fitted, images):
    return image_score(squared_distances(images[0].double(), *fitted.head))


def test_one_gaussian_gives_the_mahalanobis_distance_of_the_pooled_patches():
    train, new = parts(12), parts(3)
    fitted = fit_patches(task_of(splits=0), dealt({"train": train}, 3))
    rows = train[0].flatten(0, 1).double().numpy()
    covariance = np.cov(rows.T, bias=True)
    inverse = np.linalg.inv(covariance + 0.03 * covariance.diagonal().mean() * np.eye(WIDTH))
    offsets = new[0].numpy() - rows.mean(0)
    ratios = (
        scores(fitted, new).numpy()
        / np.einsum("npi,ij,npj->np", offsets, inverse, offsets).max(1) ** 0.5
    )
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


def test_left_out_scores_are_those_of_a_gaussian_without_the_whole_group():
    (tokens, _, groups), transcript = (train := parts(6, images=2)), []
    fit_patches(task_of(splits=0), [{"train": train}], transcript=transcript)
    (bins,) = (sums["bins"] for query, _, sums in transcript if query == "left_out")
    damping, expected = 0.03 * tokens.flatten(0, 1).var(0, False).mean() * 6 / 5, []
    for group in range(6):
        rows = tokens[groups != group].flatten(0, 1)
        inverse = (rows.T.cov(correction=0) + damping * torch.eye(WIDTH)).inverse()
        offsets = tokens[groups == group] - rows.mean(0)
        expected += ((offsets @ inverse * offsets).sum(2).amax(1).log() / 2).tolist()
    np.testing.assert_allclose(
        _LOG_SCORE_EDGES[:-1].repeat_interleave((2 * bins).round().long()),
        sorted(expected),
        atol=0.003,
    )


def test_a_mixture_finds_what_one_gaussian_cannot():
    train, test = (
        parts(60),
        tuple(map(torch.cat, zip(parts(60), parts(60, 1.0, first=60), strict=True))),
    )
    found = {}
    for splits in (0, 1):
        fitted = fit_patches(
            task := task_of(splits=splits), [{"train": train, "test": (*test[:2], test[2] + 99)}]
        )
        found[splits] = metrics_of(fitted, task)["auroc"]
        assert found[splits] == pytest.approx(
            roc_auc_score(test[1], scores(fitted, test)), abs=0.005
        )
    assert found[1] > max(found[0] + 0.1, 0.85)


@pytest.mark.parametrize("rate", [0.05, 0.2])
def test_new_good_images_raise_false_alarms_at_the_rate_that_was_asked_for(rate):
    fitted = fit_patches(task_of(false_alarms=rate, splits=1), dealt({"train": parts(300)}, 3))
    assert (scores(fitted, parts(3000)) > 1).float().mean() == pytest.approx(rate, abs=0.03)


def test_known_defects_move_only_the_threshold():
    train, good = parts(40), parts(500)

    def alarms(val=None, **options):
        splits = {"train": train} | ({"val": val} if val else {})
        fitted = fit_patches(task_of(splits=1, **options), [splits])
        return scores(fitted, good), val and (scores(fitted, val) > 1).float().mean()

    plain, _ = alarms()
    spared, found = alarms(parts(6, 9.0, first=99))
    assert found == 1
    assert (spared > 1).sum() < (plain > 1).sum()
    torch.testing.assert_close(spared / spared[0], plain / plain[0])
    assert alarms(faint := parts(20, 0.3, first=99))[1] < 0.8 <= alarms(faint, sensitivity=0.8)[1]


def test_behind_the_gate_sums_need_ten_groups_and_one_more_part_changes_none():
    train, ledgers, told = parts(21, images=2), Ledgers(), []
    for count in (9, 20, 21):
        own, transcript = tuple(each[train[2] < count] for each in train), []
        fit_patches(task_of(is_gated=True), dealt({"train": own}, 3), ledgers, transcript)
        told.append([sums["gram"] for query, _, sums in transcript if "gram" in sums])
    assert not told[0]
    torch.testing.assert_close(told[1], told[2], rtol=0, atol=0)


def test_every_component_has_the_weight_of_ten_groups_or_more():
    """All patches of a part are alike here, so three axes would leave a few parts in each."""
    tokens = torch.randn(24, 1, WIDTH) + 0.05 * torch.randn(24, 16, WIDTH)
    train, transcript = (tokens, torch.zeros(24).long(), torch.arange(24)), []
    fit_patches(task_of(splits=3), [{"train": train}], transcript=transcript)
    axes = [args for query, args, _ in transcript if query == "mixture_moments"][-1]
    sides = (4 * F.linear(tokens.double(), axes["weight"], axes["bias"])).sigmoid()
    assert 0 < sides.shape[2] < 3
    for signs in itertools.product([True, False], repeat=sides.shape[2]):
        weights = sides.where(torch.tensor(signs), 1 - sides).prod(dim=2).mean(dim=1)
        assert weights.sum() ** 2 / weights.square().sum() >= 10


def test_the_file_holds_no_span_of_few_patches():
    tokens, labels, groups = parts(10)
    fitted = fit_patches(task_of(splits=0), [{"train": (tokens[:, :1], labels, groups)}])
    gains = torch.linalg.svdvals(fitted.head.weight)
    assert (gains < gains[0] * (1 - 1e-6)).sum() == 10 // 4


def test_a_run_finds_stains_shows_where_and_lets_an_odd_site_keep_its_own_model():
    write_defect_sites()
    dark = {"colour": (200, 180, 60)}  # the colour of the others' stains
    write_parts("sites/odd/good", 20, 7, **dark)
    write_parts("sites/site0/train/stain", 2, 8, is_defect=True)
    flags = ["--task=defects", "--task.splits=1", "--data.source=sites", "--data.test_fraction=0"]
    assert main(["train", *FROZEN, *flags, "--out=run"]) == 0
    assert summary("run")["classifier/auroc"] > 0.9
    assert summary("run")["classifier/val_images"] == 2
    rng = np.random.default_rng(99)
    picture, stain = part(rng, is_defect=True, side=50)
    save("new/stained.png", picture)
    save("new/usual.png", part(rng)[0])
    assert main(["predict", "run", "--data.source=new", "--maps=maps"]) == 0
    assert [row["defect"] for row in table("predictions.csv")] == ["true", "false"]
    heat = np.asarray(Image.open("maps/stained.png"))
    assert heat[stain].mean() > 1.3 * heat[~stain].mean()
    assert main(["predict", "run", "--data.source=new", "--site=odd"]) == 0
    assert [row["defect"] for row in table("predictions.csv")] == ["true", "true"]


def test_an_image_that_is_cut_into_tiles_is_judged_by_its_worst():
    write_parts("sites/a/train/good", 10, 0, side=60)
    write_parts("sites/a/test/good", 3, 1, side=60)
    write_parts("sites/a/test/stain", 3, 2, is_defect=True, side=60)
    flags = ["--task=defects", "--data.source=sites", "--data.tile=32", "--out=run"]
    assert main(["train", *FROZEN, *flags]) == 0
    assert (summary("run")["classifier/images"], summary("run")["classifier/recall"]) == (6, 1)
    assert float(table("run/sites.csv")[0]["federated:defect"]) == 1
    assert main(["predict", "run", "--data.source=sites/a/test/stain"]) == 0
    assert [row["defect"] for row in table("predictions.csv")] == ["true"] * 3
