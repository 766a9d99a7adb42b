"""DINO against lightly's loss, and MAE against a loop over its patches."""

from pathlib import Path

import pytest
import torch
from helpers import SMALL, TINY_FLAGS, batch_of, built, trainer, write_classes
from lightly.loss import DINOLoss
from lightning.pytorch.callbacks import LambdaCallback
from oracles import assert_same_loss

import fedssl
from fedssl import DINO, MAE
from fedssl.models import Encoder, vit
from fedssl.models.encoders import fitting_size
from fedssl.options.layers import read_arguments
from fedssl.run.building import configure, make_run

TIMM_VIT = "timm/test_vit"


@pytest.mark.parametrize("crops", [0, 3])
def test_dino_matches_lightly_over_two_steps(crops):
    method = built(DINO, local_crops=crops, target_temperature=0.07, centre_momentum=0.6)
    theirs = DINOLoss(8, 0.07, 0.07, 0, student_temp=0.1, center_momentum=0.6)
    for parameter in method.target.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    for _ in range(2):
        batch, small = batch_of(), torch.rand(crops, 6, 3, 8, 8)
        batch.more_views = (small,) if crops else ()
        reference = theirs(
            [method.target(view) for view in batch.views],
            [method.online()(view) for view in [*batch.views, *small]],
        )
        parameters = list(method.online().parameters())
        assert_same_loss(method.loss(batch), reference, parameters, 1e-3)
        method.on_train_batch_end(None, batch, 0)
    torch.testing.assert_close(method.centre, theirs.center.flatten())


@pytest.mark.parametrize(("encoder", "side"), [("small_cnn", 8), ("tiny_vit", 8), ("cct", 16)])
def test_dinos_small_crops_have_a_side_that_the_encoder_takes(encoder, side):
    assert built(DINO, encoder=encoder).crops[1] == fedssl.Crops(4, side, (0.05, 0.4))


@pytest.mark.parametrize("normalise", [False, True])
def test_mae_scores_the_hidden_patches_with_a_decoder_that_sees_them_in_their_places(normalise):
    method, batch = built(MAE, encoder="tiny_vit", normalise=normalise), batch_of(3)
    decoder, errors = method.decoder, []
    with torch.random.fork_rng():
        orders = torch.rand(3, 16).argsort(dim=1)
    for image, order in zip(batch.views[0], orders, strict=True):
        seen = order[:4].tolist()
        encoded = decoder.narrow(method.encoder.tokens(image[None], order[None, :4]))[0]
        grid = torch.stack(
            [encoded[seen.index(p)] if p in seen else decoder.blank for p in range(16)]
        )
        painted = decoder.paint(decoder.blocks(grid[None] + vit.positions(4, 64, grid.device)))[0]
        for place in order[4:].tolist():
            row, column = 4 * (place // 4), 4 * (place % 4)
            patch = image[:, row : row + 4, column : column + 4].flatten()
            wanted = (patch - patch.mean()) / (patch.var() + 1e-6).sqrt() if normalise else patch
            errors.append((painted[place] - wanted).square().mean())
    assert_same_loss(method.loss(batch), sum(errors) / 36, list(method.parameters()), 1e-3)


@pytest.mark.parametrize("architecture", ["tiny_vit", TIMM_VIT])
def test_tokens_see_only_their_patches_and_all_of_them_give_the_features(architecture):
    if architecture == TIMM_VIT:
        pytest.importorskip("timm")
    encoder = Encoder(architecture, image_size=32)
    images, patch = torch.rand(2, 3, 32, 32, requires_grad=True), encoder.patch_size
    everything = torch.randperm((32 // patch) ** 2).expand(2, -1)
    torch.testing.assert_close(encoder.pool(encoder.tokens(images, everything)), encoder(images))
    encoder.tokens(images, torch.tensor([[1], [0]])).sin().sum().backward()
    expected = torch.zeros(2, 32, 32, dtype=torch.bool)
    expected[0, :patch, patch : 2 * patch] = expected[1, :patch, :patch] = True
    assert torch.equal(images.grad.any(dim=1), expected)


def test_a_size_is_rounded_to_whole_patches():
    pytest.importorskip("timm")
    sizes = {"timm/vit_small_patch14_dinov2": (64, 70), TIMM_VIT: (28, 32), "resnet18": (27, 27)}
    assert all(fitting_size(name, size) == right for name, (size, right) in sizes.items())


def test_the_automatic_size_is_one_that_the_vit_sees_whole():
    pytest.importorskip("timm")
    write_classes(Path("odd"), classes=2, per_class=15, size=28)
    flags = [*TINY_FLAGS, "--data.source=odd", f"--encoder={TIMM_VIT}"]
    config = configure(read_arguments(flags))
    assert make_run(config, measures=[]).config["data.image_size"] == 32


def test_mae_lowers_its_loss(data):
    history = []
    watch = LambdaCallback(
        on_train_epoch_end=lambda t, _: history.append(t.callback_metrics["train/loss"].item())
    )
    method = MAE(**SMALL | {"encoder": "tiny_vit"}, optimizer="adam", lr=1e-3)
    trainer(4, callbacks=[watch]).fit(method, fedssl.Pooled(data, batch_size=16))
    assert history[-1] < history[0] - 0.1
