import pytest
import torch
from helpers import long, saved_weights
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from fedssl import UsageError, load_encoder
from fedssl.models import Encoder, save_encoder


@pytest.mark.parametrize(
    ("name", "features", "parameters"),
    [("resnet18", 512, 11_168_832), ("resnet50", 2048, 23_500_352), ("small_cnn", 512, 93_472)],
)
def test_encoders_have_the_known_sizes_and_group_norm(name, features, parameters):
    encoder = Encoder(name)
    assert encoder(torch.rand(2, 3, 32, 32)).shape == (2, features)
    assert sum(p.numel() for p in encoder.parameters()) == parameters
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in encoder.modules())


def test_the_stem_keeps_the_resolution_of_small_images_only():
    small, large = (Encoder("resnet18", image_size=size).backbone for size in (32, 224))
    assert small.maxpool(small.conv1(torch.rand(1, 3, 32, 32))).shape[-1] == 32
    assert large.maxpool(large.conv1(torch.rand(1, 3, 224, 224))).shape[-1] == 56


@pytest.mark.parametrize("norm", ["group", "batch"])
@pytest.mark.parametrize("name", ["small_cnn", "resnet18"])
def test_an_exported_encoder_gives_the_same_features(name, norm, tmp_path):
    encoder, images = Encoder(name, norm, 16), torch.rand(4, 3, 16, 16)
    encoder(images)  # moves BatchNorm's statistics
    save_encoder(encoder, "encoder.safetensors")
    random_state = torch.get_rng_state()
    assert torch.equal(load_encoder(tmp_path)(images), encoder.eval()(images))
    assert torch.equal(torch.get_rng_state(), random_state)
    with safe_open("encoder.safetensors", "pt") as file:
        assert file.metadata() == {
            "crc32": file.metadata()["crc32"],
            "architecture": name,
            "norm": norm,
            "image_size": "16",
            "mean": "[0.5, 0.5, 0.5]",
            "std": "[0.25, 0.25, 0.25]",
            "format_version": "1",
        }


def test_foreign_and_newer_files_are_refused(tmp_path):
    (tmp_path / "text").write_text("not tensors")
    save_file({"a": torch.ones(1)}, "foreign")
    save_file({"a": torch.ones(1)}, "newer", {"format_version": "99"})
    for name, words in [
        ("text", "cannot read"),
        ("gone", "cannot read"),
        ("foreign", "no format"),
        ("newer", "upgrade"),
    ]:
        with pytest.raises(UsageError, match=words):
            load_encoder(name)


def test_cct_has_the_published_size_and_pools_tokens_at_any_image_size():
    # CCT-7/3x1 has 3.76 million weights, of which 2,570 are its CIFAR-10 classifier.
    assert sum(p.numel() for p in Encoder("cct").parameters()) + 2570 == pytest.approx(
        3.76e6, rel=2e-3
    )
    for size in (16, 33, 64):
        assert Encoder("cct", image_size=size)(torch.rand(2, 3, size, size)).shape == (2, 256)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/test_vit", *long("cct", "timm/test_resnet")])
def test_other_encoders_train_and_load(name, train):
    run = train(f"--encoder={name}", "--data.image_size=32", "--data.limit=16", "--rounds=1")
    saved = {k.removeprefix("method.encoder."): t for k, t in saved_weights(run).items()}
    assert all(torch.equal(t, saved[k]) for k, t in load_encoder(run).state_dict().items())


def test_a_pretrained_encoder_keeps_its_scaling_and_loads_without_the_hub(monkeypatch):
    import timm

    asked, create = [], timm.create_model

    def offline(name, pretrained, **options):
        asked.append(pretrained)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    encoder, images = Encoder("timm/resnet10t", pretrained=True).eval(), torch.rand(2, 3, 32, 32)
    mean, std = (
        torch.tensor(v).view(3, 1, 1) for v in [(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)]
    )
    save_encoder(encoder, "encoder.safetensors")
    torch.testing.assert_close(load_encoder(".")(images), encoder.backbone((images - mean) / std))
    assert asked == [True, False]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--encoder=timm/resnet_18", "timm/resnet18?"),
        ("--encoder=timm/hf-hub:a/b", "no model"),
        ("--pretrained", "timm/NAME"),
    ],
)
def test_unknown_encoders_and_weights_are_refused(flag, words, tiny, refused):
    assert words in refused(*tiny, flag)
