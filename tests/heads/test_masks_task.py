from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import long, summary, table
from hypothesis import given
from hypothesis import strategies as st
from in_memory import dealt
from patch_sites import fit_patches, patch_site
from PIL import Image
from scipy.ndimage import uniform_filter
from shapes import FROZEN, save, write_mask_sites, write_scenes, write_volume
from sklearn.metrics import f1_score, jaccard_score

import fedssl
from fedssl.cli import main
from fedssl.evaluation import patches
from fedssl.heads.census import Census
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.gate.rules import jitter_share_needed
from fedssl.heads.mask_rows import cell_shares
from fedssl.heads.overlaps import overlap_scores, overlap_sums
from fedssl.heads.queries import BadQuery
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.tasks import Masks
from fedssl.models.patches import patch_tokens
from fedssl.models.segmenter import pixel_probabilities

WIDTH = 48


def task_of(is_gated=False, classes="012", **options):
    outputs = Outputs(list(classes), has_masks=True)
    return Masks(**{"steps": 3} | options).bind(outputs, Settings(is_gated=is_gated))


def outlined(count, images=1):
    """Each quarter of an image has a look of its own. Only the first patient has class 2."""
    groups = torch.arange(count).repeat_interleave(images)
    quarters = torch.randint(2, (len(groups), 1, 2, 2))
    quarters[0, 0, 0, 0] = 2
    looks = torch.randn(len(groups), WIDTH, 2, 2) + (quarters == 1)
    tokens = F.interpolate(looks, 8).flatten(2).mT + 0.3 * torch.randn(len(groups), 64, WIDTH)
    return tokens, F.interpolate(quarters.float(), 32)[:, 0].long(), groups


def gated_run(train, ledgers, **more):
    transcript, census = [], Census(may_fit_val=False)
    parts = dealt({"train": train, **more}, 3)
    fitted = fit_patches(task_of(is_gated=True), parts, ledgers, transcript, census)
    return fitted, transcript, census


def told(transcript, query):
    return torch.cat(
        [t.flatten() for q, _, sums in transcript if q == query for t in sums.values()]
    )


def test_the_gradient_is_that_of_the_weighted_cross_entropy_over_the_labelled_pixels():
    tokens, masks, groups = outlined(3, images=2)
    masks[:, :3] = -1
    weight, bias = (torch.randn(*shape).double().requires_grad_() for shape in ((48, WIDTH), (48,)))
    class_weights = torch.tensor([0.5, 1, 4.0]).double()
    asked = {"weight": weight.detach(), "bias": bias.detach(), "class_weights": class_weights}
    asked |= {"extents": torch.ones(3), "patches": torch.tensor(64)}
    asked |= {"view": torch.tensor(1), "step": torch.tensor(0)}
    found = patch_site(task_of(), {"train": (tokens, masks, groups)}).answer("gradient", asked)
    logits = F.pixel_shuffle(F.linear(tokens.double(), weight, bias).mT.unflatten(2, (8, 8)), 4)
    losses = F.cross_entropy(logits, masks, class_weights, ignore_index=-1, reduction="none")
    (16 * losses.mean((1, 2)).sum() / 2).backward()
    torch.testing.assert_close(found, {"weight": weight.grad, "bias": bias.grad}, atol=1e-4, rtol=0)


def test_the_loss_is_that_of_ridge_regressions_that_each_lack_a_whole_group():
    tokens, masks, groups = train = outlined(5, images=2)
    transcript = []
    fit_patches(task_of(), [{"train": train}], transcript=transcript)
    (errors,) = (sums["errors"] for query, _, sums in transcript if query == "left_out")
    rows, groups = (
        F.pad(tokens.flatten(0, 1), (0, 1), value=1).double(),
        groups.repeat_interleave(64),
    )
    targets = F.one_hot(masks[:, ::4, ::4].flatten()).double()
    penalty = F.pad(torch.full([WIDTH], 3 * 640 * rows[:, :-1].var(0, False).mean()), (0, 1)).diag()
    expected = 0
    for group in range(5):
        known, own = rows[groups != group], groups == group
        solution = torch.linalg.solve(known.T @ known + penalty, known.T @ targets[groups != group])
        expected += (rows[own] @ solution - targets[own]).square().mean(0)
    torch.testing.assert_close(errors, expected, rtol=1e-3, atol=1e-4)


def test_how_the_masks_are_spread_over_sites_changes_nothing():
    train = outlined(6, images=2)
    pooled, apart = (fit_patches(task_of(), dealt({"train": train}, sites)) for sites in (1, 3))
    torch.testing.assert_close(pooled.head, apart.head, atol=1e-4, rtol=1e-4)


@given(st.integers(1, 5), st.integers(1, 3))
def test_a_cells_target_is_the_share_of_its_pixels(side, pixels):
    mask = torch.randint(-1, 3, (4 * side * pixels,) * 2)
    expected = F.avg_pool2d((mask == torch.arange(3)[:, None, None]).float(), pixels)
    found = cell_shares(mask, side, 3).flatten(1).T.unflatten(1, (side, side))
    torch.testing.assert_close(F.pixel_shuffle(found, 4), expected)


def test_the_filter_is_the_guided_filter_and_moves_an_outline_to_the_edge():
    image = (torch.arange(64) >= 36).float().expand(1, 1, 64, 64)
    odds = (torch.arange(16.0) - 7.5).expand(1, 1, 16, 16) / 2  # even at pixel 32
    logits = F.pixel_unshuffle(torch.cat([0 * odds, odds], dim=1), 4).flatten(2).mT
    found = pixel_probabilities(logits, image)[0, 1, 32]
    assert (found > 0.5).nonzero().min() == 36

    def mean(values):
        return uniform_filter(values, 9, mode="constant") / uniform_filter(
            np.ones(32), 9, mode="constant"
        )

    def resized(values, side):
        return F.interpolate(torch.as_tensor(values)[None, None], side, mode="linear")[0, 0].numpy()

    guide, chance = resized(image[0, 0, 0], 32), 1 / (1 + np.exp(-resized(odds[0, 0, 0], 32)))
    slope = (mean(guide * chance) - mean(guide) * mean(chance)) / (
        mean(guide**2) - mean(guide) ** 2 + 1e-3
    )
    offset = mean(chance) - slope * mean(guide)
    expected = resized(mean(slope), 64) * image[0, 0, 0].numpy() + resized(mean(offset), 64)
    np.testing.assert_allclose(found, expected.clip(0, 1), atol=1e-3)


def test_scores_are_scikit_learns_and_their_intervals_follow_the_groups():
    rng = np.random.default_rng(0)
    truths = rng.choice(3, (60, 200), p=[0.6, 0.3, 0.1])
    guesses = np.where(rng.random((60, 200)) < rng.uniform(0, 0.6, (60, 1)), 0, truths)
    pairs = torch.tensor(np.stack([np.bincount(row, None, 9) for row in 3 * truths + guesses]))
    pairs = pairs.view(60, 3, 3).double() / 200
    scores = overlap_scores(overlap_sums(pairs, torch.arange(60)), "abc", torch.tensor([1, 0, 0]))
    for name, oracle in {"iou": jaccard_score, "dice": f1_score}.items():
        expected = oracle(truths.ravel(), guesses.ravel(), average=None)
        assert scores.columns[name] == pytest.approx(expected)
        assert scores.overall[name] == pytest.approx(expected[1:].mean())
    drawn = pairs[rng.integers(60, size=(2000, 60))].sum(1)
    ious = drawn[:, 1, 1] / (drawn[:, 1].sum(1) + drawn[:, :, 1].sum(1) - drawn[:, 1, 1])
    ends = scores.columns["iou_low"][1], scores.columns["iou_high"][1]
    assert ends == pytest.approx(np.percentile(ious, [2.5, 97.5]), abs=0.005)
    copies = overlap_scores(
        overlap_sums(pairs.repeat(5, 1, 1), torch.arange(60).repeat(5)),
        "abc",
        torch.tensor([1, 0, 0]),
    )
    assert copies.columns["iou_low"] == pytest.approx(scores.columns["iou_low"])


@pytest.mark.parametrize(("column", "view"), [(0, patches.ZOOMED), (None, patches.MIRRORED)])
def test_a_class_that_keeps_to_one_side_is_never_mirrored(column, view):
    tokens, masks, groups = outlined(6)
    masks.zero_()
    for row, mask in enumerate(masks):
        mask[:, 24 * (row % 2) if column is None else column :][:, :8] = 1
    transcript = []
    fit_patches(task_of(steps=1), [{"train": (tokens, masks, groups)}], transcript=transcript)
    assert {int(asked["view"]) for q, asked, _ in transcript if q == "gradient"} == {view}


@pytest.mark.parametrize("count", [9, 12])
def test_self_training_adds_the_guesses_at_ten_groups_or_more_to_each_gradient(count):
    task, transcript = task_of(is_gated=True), []
    task.settings = replace(task.settings, self_training=1)
    train, (tokens, masks, groups) = outlined(12), outlined(count)
    splits = {"train": train, "unlabelled": (tokens, masks, groups + 300)}
    fitted = fit_patches(task, dealt(splits, 3), Ledgers(), transcript)
    assert sum(query == "guessed_gradient" for query, _, _ in transcript) == 3 * (count > 9)
    without = fit_patches(task, dealt({"train": train}, 3), Ledgers())
    assert torch.equal(fitted.head.weight, without.head.weight) == (count == 9)


def test_the_background_is_the_class_that_covers_most_whatever_its_place():
    tokens, masks, groups = outlined(4)
    masks = torch.where(masks == 2, 0, 1)
    fitted = fit_patches(task_of(classes="01"), [{"train": (tokens, masks, groups)}])
    assert fitted.extras["is_background"].tolist() == [0, 1]


# The gate.


def test_the_patches_of_nine_patients_are_in_no_sum():
    fitted, transcript, census = gated_run(outlined(9, images=3), Ledgers())
    assert fitted is None
    assert {query for query, _, _ in transcript} == {"census", "admit"}
    assert census.admission.waiting == 27


def test_new_and_corrected_masks_wait_for_ten_groups_even_across_a_restart():
    (tokens, masks, groups), test = outlined(22), outlined(12)
    test = *test[:2], test[2] + 300

    def run(count, corrected=0, corrected_test=0):
        train, held = masks.clone(), test[1].clone()
        train[:corrected, -1], held[:corrected_test, -1] = -1, -1
        own = tuple(part[:count] for part in (tokens, train, groups))
        _, transcript, census = gated_run(
            own, Ledgers(Path("ledgers")), test=(test[0], held, test[2])
        )
        questions = "coverage", "patch_moments", "gradient", "left_out", "held_out_tallies"
        return torch.cat([told(transcript, each) for each in questions]), census.metrics()

    before, _ = run(12)
    for changes, waiting in {(13,): (1, 0), (12, 9): (9, 0), (12, 0, 1): (0, 1)}.items():
        after, metrics = run(*changes)
        assert torch.equal(after, before)
        assert tuple(metrics.values()) == waiting
    corrected, metrics = run(12, 10)
    assert not torch.equal(corrected, before)
    assert metrics["waiting_labels"] == 0


@pytest.mark.parametrize(
    ("amounts", "groups", "share"),
    [
        ([0, 0], [0, 1], 1),
        ([5, 5, 5], [7, 7, 7], 1),
        ([9, 0.1, 0.1], [0, 1, 2], 1),
        ([2, 2], [0, 1], 0.5),
        ([2, 2, 2], [0, 1, 2], 0),
    ],
)
def test_only_other_groups_with_as_much_of_a_class_stand_in_for_jitter(amounts, groups, share):
    found = jitter_share_needed(torch.tensor(amounts).double(), torch.tensor(groups))
    assert found**2 == pytest.approx(share, abs=1e-3)


def test_the_only_patient_with_a_class_keeps_the_features_of_that_object():
    likenesses = {True: [], False: []}
    for is_gated in [True] * 6 + [False]:
        tokens, _, _ = train = outlined(12)
        transcript, ledgers = [], Ledgers() if is_gated else None
        fitted = fit_patches(task_of(is_gated), dealt({"train": train}, 3), ledgers, transcript)
        (sums,) = (own for query, _, own in transcript if query == "patch_moments")
        mean = sums["total"] / sums["mass"]
        steps = [
            own["weight"] - own["bias"].outer(mean) for q, _, own in transcript if q == "gradient"
        ]
        guesses = [
            each[32:].mean(0)
            for each in (*steps, sum(steps), steps[1] - steps[0], fitted.head.weight)
        ]
        guesses.append(sums["sums"][2] - sums["targets"][2] * mean)
        secret = tokens[0].view(8, 8, -1)[:4, :4].mean((0, 1)) - mean
        likenesses[is_gated].append(F.cosine_similarity(torch.stack(guesses), secret).abs().max())
    assert likenesses[False][0] > 0.95
    assert np.mean(likenesses[True]) < 0.8


@pytest.mark.parametrize("wrong", [{"patches": torch.tensor(1)}, {"weight": torch.zeros(48, 7)}])
def test_a_site_refuses_a_sample_or_a_head_that_does_not_fit(wrong):
    asked = {"weight": torch.zeros(48, WIDTH), "bias": torch.zeros(48), "view": torch.tensor(1)}
    asked |= {"class_weights": torch.ones(3), "extents": torch.ones(3), "step": torch.tensor(0)}
    site = patch_site(task_of(), {"train": outlined(2)})
    with pytest.raises(BadQuery):
        site.answer("gradient", asked | {"patches": torch.tensor(64)} | wrong)


# Whole runs.


def iou_of(predicted, folder):
    files = sorted(Path(folder).iterdir())
    pairs = [[np.asarray(Image.open(f)) for f in (own, Path(predicted, own.name))] for own in files]
    truths, guesses = (np.stack(each).ravel() for each in zip(*pairs, strict=True))
    return jaccard_score(truths, guesses, labels=[128, 255], average="macro")


def test_a_run_learns_masks_and_predict_writes_them_at_each_images_own_size(refused_command):
    write_mask_sites()
    assert main(["train", *FROZEN, "--data.source=sites", "--out=run"]) == 0
    assert summary("run")["classifier/iou"] > 0.8
    row = table("run/sites.csv")[0]
    assert float(row["federated_low"]) < float(row["federated"]) < float(row["federated_high"])
    assert float(row["federated:255_low"]) < float(row["federated:255"])
    predict = ["predict", "run", "--data.source=sites/site0/test"]
    for _ in range(2):
        assert main([*predict, "--maps=maps"]) == 0
    assert iou_of("maps", "sites/site0/test/masks") == pytest.approx(
        float(row["federated"]), abs=0.05
    )
    assert list(table("predictions.csv")[3]) == ["file", "share_0", "share_128", "share_255"]
    for folder in ("masks", "images"):
        assert "may be a mask or image of yours" in refused_command(
            *predict, f"--maps=sites/site0/test/{folder}"
        )

    Path("maps/10-0.png").replace(accepted := Path("sites/site0/test/masks/10-0.png"))
    assert accepted.name in refused_command(*predict, f"--maps={accepted.parent}")

    write_scenes("large", 1, height=70, width=100)
    save("large/images/deeper/0-0.png", np.zeros((9, 7), "u1"))
    assert main(["predict", "run", "--data.source=large", "--data.tile=44", "--maps=tiled"]) == 0
    assert iou_of("tiled", "large/masks") > 0.75
    assert len(table("predictions.csv")) == 2
    for _ in range(2):
        assert main(["predict", "run", "--data.source=tiled", "--maps=tiled/again"]) == 0
    assert len(table("predictions.csv")) == 2
    assert Image.open("tiled/deeper/0-0.png").size == (7, 9)


def test_a_volumes_mask_is_written_with_its_geometry():
    affine = np.array([[0, -1, 0, 5], [1, 0, 0, 7], [0, 0, 2, -3], [0, 0, 0, 1.0]])
    for seed in range(2):
        write_volume("sites/site0", str(seed), seed)
    truth = write_volume("new", "a", 9, affine, scale=7.0)
    flags = ["--data.source=sites", "--data.test_fraction=0", "--task=masks", "--task.steps=10"]
    assert main(["train", *FROZEN, *flags, "--out=run"]) == 0
    assert main(["predict", "run", "--data.source=new", "--maps=maps", "--per=group"]) == 0
    found = nibabel.load("maps/a.nii.gz")
    np.testing.assert_array_equal(found.affine, affine)
    assert jaccard_score(truth.ravel(), np.asarray(found.dataobj).ravel()) > 0.8
    (row,) = table("predictions.csv")
    assert (row["group"], row["images"]) == ("new/images/a.nii.gz", "6")


def test_with_many_images_each_gives_a_sample_that_comes_from_the_disk(monkeypatch):
    write_mask_sites(test=1)
    monkeypatch.setattr("fedssl.heads.tasks.masks._MAX_ROWS", 400)
    flags = ["--data.source=sites", "--task=masks", "--task.steps=10"]
    assert main(["train", *FROZEN, *flags, "--out=run"]) == 0
    assert summary("run")["classifier/iou"] > 0.7
    patches.clear_cache()
    assert main(["refit", "run", "--out=first", "--report=false"]) == 0
    patches.clear_cache()
    computed, compute = [], patches.tokens_of
    monkeypatch.setattr(patches, "tokens_of", lambda *a: computed.append(a[1].any()) or compute(*a))
    assert main(["refit", "run", "--out=second", "--report=false"]) == 0
    assert not any(computed)
    assert summary("second")["classifier/iou"] == pytest.approx(summary("run")["classifier/iou"])


@pytest.mark.parametrize(
    "name",
    ["tiny_cnn", "timm/test_vit", *long("resnet18", "sprint_cnn", "cct", "timm/test_resnet")],
)
def test_every_kind_of_encoder_gives_a_square_grid_of_standardised_tokens(name):
    encoder = fedssl.models.Encoder(name, image_size=32).eval()
    tokens = patch_tokens(encoder, torch.rand(2, 3, 32, 32), (0.5, 1))
    assert tokens.shape[1] in (4, 16, 64, 256)
    torch.testing.assert_close(
        tokens.var(dim=2, correction=0).mean().item(), 1.0, atol=0.05, rtol=0
    )
