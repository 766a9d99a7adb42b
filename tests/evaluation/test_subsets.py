import numpy as np
import pytest
import torch
from helpers import federation, summary
from hypothesis import given
from hypothesis import strategies as st

import fedssl
from fedssl.evaluation import embed
from fedssl.evaluation.subsets import greedy_cover, select_subset


def test_two_blocks_each_give_one():
    picked = greedy_cover(torch.block_diag(torch.ones(4, 4), torch.ones(3, 3)), 2)
    assert [row < 4 for row in picked] == [True, False]


@given(st.integers(2, 9), st.integers(0, 1000))
def test_each_pick_is_the_best_by_the_objective_itself(count, seed):
    half = torch.from_numpy(np.random.default_rng(seed).random((count, count)))
    similar, picked = half + half.T, []

    def objective(chosen):
        return sum(similar[i, j] for j in chosen for i in range(count) if i not in chosen)

    for _ in range(count - 1):
        picked.append(max(set(range(count)) - set(picked), key=lambda e: objective([*picked, e])))
    assert objective(greedy_cover(similar, count - 1)) == objective(picked)
    assert greedy_cover(similar, count - 2) == picked[: count - 2]


def test_each_latent_class_keeps_its_share():
    features = torch.eye(2).repeat_interleave(torch.tensor([60, 20]), 0) + torch.rand(80, 2) / 10
    kept = select_subset(features, 40, classes=2, seed=0)
    assert (len(set(kept)), (kept < 60).sum()) == (40, 30)


@pytest.mark.slow
def test_a_client_chooses_from_its_own_images_alone(train, data, image_folder):
    proxy = train(out="proxy")
    fewer = federation(fedssl.ImageData(image_folder, keep=0.5, proxy=str(proxy)))
    for whole, client in zip(federation(data).clients, fewer.clients, strict=True):
        features = embed(fedssl.load_encoder(proxy), data.train.pixels[whole.rows])
        chosen = select_subset(features, round(len(whole.rows) / 2), 3, seed=0)
        assert client.rows.tolist() == whole.rows[chosen].tolist()
    for how in (f"--data.proxy={proxy}", "--data.keep_by=random"):
        assert summary(train("--data.keep=0.5", how, out=how[7:11]))["train/images"] == 16
