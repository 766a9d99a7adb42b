"""Published weights give the features that their own libraries give."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file

import fedssl
from fedssl.evaluation.features import evaluating
from fedssl.models import Encoder, portable, save_encoder
from fedssl.models.origin import Origin


@pytest.mark.parametrize(
    ("arguments", "scaling"),
    [
        ({}, {"mean": (0.7, 0.6, 0.7), "std": (0.2, 0.1, 0.15)}),
        ({"init_values": 0.1}, {}),
        ({"global_pool": "avg"}, {}),
        ({"depth": 2, "act_layer": "relu"}, {}),
    ],
)
def test_a_folder_of_timm_is_the_model_that_was_saved(arguments, scaling):
    model = timm.create_model("test_vit", pretrained_cfg_overlay=scaling, **arguments).eval()
    stated = {key: value for key, value in arguments.items() if key != "global_pool"}
    timm.models.save_for_hf(model, "folder", model_args=stated, safe_serialization=True)
    origin, settings = Origin("folder"), model.pretrained_cfg
    images = torch.rand(2, 3, origin.image_size, origin.image_size)
    mean, std = (torch.tensor(settings[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = model.forward_head(model.forward_features((images - mean) / std), pre_logits=True)
    save_encoder(origin.encoder("group", origin.image_size, 3), "encoder.safetensors")
    encoder = fedssl.load_encoder("encoder.safetensors")
    torch.testing.assert_close(encoder(images), expected, rtol=1e-4, atol=1e-4)
    exec("\n".join(portable.constructor(encoder)), scope := {})
    scope["model"].load_state_dict(encoder.backbone.state_dict())


def test_tensors_that_the_model_has_no_place_for_are_refused():
    save_file(timm.create_model("test_vit", init_values=0.1).state_dict(), "scaled.safetensors")
    with pytest.raises(fedssl.UsageError, match="gamma"):
        Origin("timm/test_vit", weights="scaled.safetensors").encoder("group", 160, 3)


def test_a_stored_architecture_cannot_name_a_file():
    with pytest.raises(fedssl.UsageError, match="cannot take the argument checkpoint_path"):
        Encoder(f"timm/test_vit {json.dumps({'checkpoint_path': 'x.pt'})}")


@pytest.mark.parametrize("side", [224, 280])
def test_dinov2_gives_the_features_of_transformers(hub, side):
    from transformers import AutoModel

    theirs, images = (
        AutoModel.from_pretrained("facebook/dinov2-small"),
        torch.rand(2, 3, side, side),
    )
    ours = Origin("facebook/dinov2-small", True).encoder("group", side, 3).eval()
    expected = theirs((images - ours.mean) / ours.std).pooler_output
    torch.testing.assert_close(ours(images), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"fit": "stretch"}, {"channels": 1}])
def test_the_exported_steps_followed_literally_give_the_pixels_of_training(options):
    rng = np.random.default_rng(0)
    Path("set").mkdir()
    for name, bands in {"a.jpg": 3, "b.png": 4, "c.webp": 4}.items():
        picture = Image.fromarray(rng.integers(0, 256, (203, 317, bands), dtype=np.uint8))
        (exif := Image.Exif())[274] = 6
        picture.save(Path("set", name), exif=exif)
    data = fedssl.ImageData("set", image_size=24, **options)
    encoder = Encoder("tiny_cnn", image_size=24, channels=data.levels.count)
    encoder.reading = data.levels.reading
    steps = portable.preprocessing(encoder, True)["steps"]
    for name, pixels in zip(data.train.names, data.train.pixels, strict=True):
        scope = {"image": Image.open(name), "Image": Image, "ImageOps": ImageOps}
        exec("\n".join(re.findall("`(.*?)`", " ".join(steps))), scope)
        assert (
            np.abs(
                np.atleast_3d(scope["image"]) - pixels.permute(1, 2, 0).numpy().astype(int)
            ).max()
            <= 1
        )
    assert "MONOCHROME1" in steps[0]


def test_evaluation_switches_tf32_off_and_back_on():
    with evaluating(torch.nn.Linear(1, 1)):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
