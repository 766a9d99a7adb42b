"""Pictures with a height and a width of their own."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import SMALL, federation, fitted, identical, long, saved_weights, summary
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import fedssl
from fedssl.cli import main
from fedssl.data import geometry
from fedssl.options.sizes import parse_size


@pytest.fixture(scope="module")
def tall(image_folder):
    return fedssl.ImageData(str(image_folder), image_size=(32, 16))


def test_each_spelling_of_a_size_is_read():
    assert {parse_size(s) for s in ("32x16", "32 X 16", "32,16", [32, 16], "[32, 16]")} == {
        (32, 16)
    }
    assert {parse_size(s) for s in (16, "16", "16x16", (16, 16), np.int64(16))} == {16}
    for text in ("16x", "3x16x16", "tall", "16.5", "4x16", "16x2000", "-16", 0):
        with pytest.raises(fedssl.UsageError, match=r"--data\.image_size must be"):
            parse_size(text)


@pytest.mark.parametrize("fit", ["stretch", "crop"])
def test_files_are_scaled_as_pillow_does_with_the_height_first(image_folder, fit):
    for cache in (False, True):
        data = fedssl.ImageData(str(image_folder), image_size="24x12", fit=fit, cache=cache)
        image = Image.open(data.train.names[0])
        scale = ImageOps.fit if fit == "crop" else Image.Image.resize
        expected = scale(image, (12, 24), Image.Resampling.BICUBIC)
        assert torch.equal(data.train.pixels[0], tv.pil_to_tensor(expected))


def test_sides_that_look_swapped_get_a_warning():
    wide = torch.randint(256, (10, 3, 12, 24), dtype=torch.uint8)
    (note,) = fedssl.ImageData(wide, image_size="24x12").notes
    assert "the images are wide: 12x24 would keep their proportions" in note
    assert not fedssl.ImageData(wide, image_size="12x24").notes


@given(seed=st.integers(0, 1000), size=st.sampled_from([None, (12, 6), (30, 20), 8]))
def test_crops_of_tall_images_match_torchvision(seed, size):
    images = torch.rand(4, 3, 24, 12, generator=torch.Generator().manual_seed(seed))
    boxes = fedssl.Views().draw_boxes(4, (24, 12), np.random.default_rng(seed))
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] + boxes[:, 2:] <= (24, 12))).all()
    ours = geometry.resized_crop(images, torch.tensor(boxes).float(), torch.zeros(4).bool(), size)
    sides = [size] * 2 if isinstance(size, int) else list(size or (24, 12))
    for image, box, crop in zip(images, boxes.astype(int).tolist(), ours, strict=True):
        torch.testing.assert_close(crop, tv.resized_crop(image, *box, sides), atol=1e-5, rtol=0)


def test_crops_keep_about_the_images_proportions():
    boxes = fedssl.Views().draw_boxes(2000, (256, 128), np.random.default_rng(0))
    proportions, areas = boxes[:, 2] / boxes[:, 3], boxes[:, 2] * boxes[:, 3] / (256 * 128)
    assert (proportions.min(), proportions.max()) == pytest.approx((1.5, 8 / 3), abs=0.05)
    assert (areas.min(), areas.max()) == pytest.approx((0.2, 1), abs=0.03)


def test_a_rotation_does_not_shear_a_tall_image():
    images, angles = torch.rand(2, 3, 24, 12), [30.0, 90.0]
    for image, angle, ours in zip(
        images, angles, geometry.rotate(images, torch.tensor(angles)), strict=True
    ):
        expected = tv.rotate(image, angle, v2.InterpolationMode.BILINEAR)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_tall_views_get_half_turns_only():
    views = fedssl.Views(crop_min=1, flip=0, jitter=0, grey=0, turn=1)
    pixels = torch.randint(256, (1, 3, 16, 8), dtype=torch.uint8).expand(40, -1, -1, -1)
    draws = views.draw(pixels.shape, np.random.default_rng(0))
    made = views.apply(pixels, draws._replace(boxes=np.tile([0.0, 0, 16, 8], (40, 1))))
    upright = pixels[0] / 255
    counts = [
        sum(torch.allclose(v, own, atol=1e-5) for v in made)
        for own in (upright, upright.flip(1, 2))
    ]
    assert sum(counts) == 40
    assert min(counts) > 10


@pytest.mark.parametrize(
    ("method", "options", "views", "sizes"),
    [
        (fedssl.SimCLR, {"encoder": "sprint_cnn"}, {"size": 16}, [(16, 8)]),
        (fedssl.DINO, {"encoder": "tiny_vit", "local_crops": 1}, {}, [(32, 16), (16, 8)]),
        (fedssl.MAE, {"encoder": "tiny_vit"}, {}, [(32, 16)]),
        *long(
            (fedssl.SimCLR, {"encoder": "cct"}, {}, [(32, 16)]),
            (fedssl.SimCLR, {"encoder": "resnet18"}, {"first_scale": 0.5}, [(16, 8)]),
            (fedssl.SimCLR, {"encoder": "student_cnn"}, {}, [(32, 16)]),
            (fedssl.SimCLR, {"encoder": "timm/test_resnet"}, {}, [(32, 16)]),
            (fedssl.SimCLR, {"encoder": "timm/test_vit"}, {}, [(32, 16)]),
        ),
    ],
)
def test_encoders_train_on_tall_views(tall, method, options, views, sizes, monkeypatch):
    batches, loss = [], method.loss
    monkeypatch.setattr(method, "loss", lambda *a: batches.append(a[1]) or loss(*a))
    fitted(tall, method(**SMALL | options), 1, views=fedssl.Views(**views), local_steps=1)
    assert [v.shape[-2:] for v in (batches[-1].views, *batches[-1].more_views)] == sizes


def test_what_needs_squares_or_whole_patches_is_refused(tall, image_folder):
    with pytest.raises(fedssl.UsageError, match="need square pictures"):
        federation(tall, fedssl.baselines.ClusterPrediction(**SMALL))
    with pytest.raises(fedssl.UsageError, match="found on square pictures"):
        fedssl.ImageData(str(image_folder), image_size="32x16", good="class0")
    odd = fedssl.ImageData(str(image_folder), image_size="32x17")
    with pytest.raises(fedssl.UsageError, match=r"use --data\.image_size 32x16"):
        federation(odd, fedssl.SimCLR(encoder="tiny_vit"))


def test_a_tall_run_resumes_and_its_files_keep_the_size(train, image_folder):
    run = train("--data.image_size=24x12", "--report=true", "--classifier.spectral=true")
    train("--data.image_size=24,12", "--stop_after=1", "--classifier.spectral=true", out="halves")
    assert main(["train", "--resume=halves"]) == 0
    assert identical(saved_weights(run), saved_weights("halves"))
    assert fedssl.load_encoder(run).input_shape == (3, 24, 12)
    assert fedssl.evaluate(run, shots=[1])["probe/accuracy"] == pytest.approx(
        summary(run)["probe/accuracy"]
    )

    rows = fedssl.predict(run, image_folder, probabilities=True)
    image = Image.open(rows[0]["file"]).resize((12, 24), Image.Resampling.BICUBIC)
    chances = fedssl.load_classifier(run)(tv.pil_to_tensor(image)[None] / 255).softmax(1)[0]
    assert [rows[0][f"p_class{k}"] for k in range(3)] == pytest.approx(chances.tolist(), abs=1e-4)


@pytest.mark.long
def test_the_exported_files_take_tall_images(train):
    run = train("--data.image_size=32x16", "--encoder=timm/test_vit", "--rounds=1")
    assert main(["export", str(run)]) == 0
    images = torch.rand(3, 3, 32, 16)
    session = onnxruntime.InferenceSession(run / "export/encoder.onnx")
    (features,) = session.run(None, {"images": images.numpy()})
    np.testing.assert_allclose(features, fedssl.load_encoder(run)(images).detach(), atol=1e-3)
    steps = json.loads(Path(run, "export/preprocessing.json").read_text())["encoder.onnx"]
    assert steps["image_size"] == [32, 16]
    assert any("image.resize((16, 32)" in step for step in steps["steps"])
    with pytest.raises(fedssl.UsageError, match=r"use --data\.image_size 32x16"):
        fedssl.models.stored_start.encoder_from(str(run), (16, 32))
