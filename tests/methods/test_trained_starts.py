import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from helpers import SMALL, federation, identical, rows, state
from safetensors.torch import save_file

import fedssl
from fedssl.cli import main
from fedssl.models import Encoder, save_encoder
from fedssl.models.origin import Origin
from fedssl.models.published import hub_name
from fedssl.options.layers import read_arguments
from fedssl.run.building import configure
from fedssl.run.parts import image_size_of
from fedssl.storage import RunRecord

GENTLE = {"optimizer": "adamw", "lr": 1e-4, "server": "FedAvg", "method.frozen_statistics": True}


@pytest.fixture
def start():
    save_encoder(Encoder("tiny_cnn", "batch", 16), "start.safetensors")
    return "start.safetensors"


def settled(*flags):
    config = configure(read_arguments(flags))
    values = config.completed_by({"method": config.make("method")}).values()
    return values | {"data.image_size": image_size_of(config)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", GENTLE | {"method.head_warmup": 1, "data.image_size": 16}),
        ("--lr=0.02", {"optimizer": "sgd", "lr": 0.02, "method.head_lr": None}),
        ("--optimizer=sgd", {"optimizer": "sgd", "lr": 1e-3}),
        ("--server.lr=0.01", {"server": "FedAdam", "server.lr": 0.01}),
        ("--method.frozen_statistics=false", {"method.frozen_statistics": False}),
        ("--rounds=1", {"method.head_warmup": 0}),
        ("--encoder=timm/resnet18.a1_in1k", GENTLE | {"pretrained": True, "data.image_size": 224}),
        ("--encoder=facebook/dinov2-small", {"lr": 1e-5, "data.image_size": 224}),
        ("--encoder=timm/resnet18.a1_in1k --pretrained=false", {"lr": 0.1, "server": "FedAdam"}),
        ("--encoder=timm/resnet18", {"pretrained": False, "lr": 0.1, "server": "FedAdam"}),
    ],
)
def test_a_trained_encoder_gets_gentle_settings_unless_others_are_given(start, flags, expected):
    assert settled(f"--encoder={start}", *flags.split()).items() >= expected.items()


def test_python_gets_the_same_settings_and_stores_them(start, data):
    module = federation(data, fedssl.BYOL(**SMALL | {"encoder": start}))
    fedssl.Run(module, rounds=1, out="run", report=False, measures=[]).fit()
    assert RunRecord("run").config.items() >= GENTLE.items()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--centralized"]])
def test_the_heads_warm_up_first_and_the_statistics_never_move(start, train, flags):
    first = state(fedssl.load_encoder(start))
    run = train(f"--encoder={start}", "--stop_after=1", *flags)
    assert identical(state(fedssl.load_encoder(run)), first)
    assert main(["train", f"--resume={run}"]) == 0
    moved = {k for k, t in state(fedssl.load_encoder(run)).items() if not t.equal(first[k])}
    assert moved == {name for name, _ in fedssl.load_encoder(start).named_parameters()}
    assert [row["train/lr"] for row in rows(run)[1:]] == pytest.approx([1e-3, 1e-4])


@pytest.mark.parametrize(
    "form", ["{}", "hf-hub:{}", "hf_hub:{}", "https://huggingface.co/{}/", "resnet18.a1_in1k"]
)
def test_hub_names_are_read_as_people_paste_them(form):
    assert hub_name(form.format("timm/resnet18.a1_in1k")) == "timm/resnet18.a1_in1k"


def test_a_file_of_torchvision_gives_its_features():
    model, images = torchvision.models.resnet18().eval(), torch.rand(2, 3, 32, 32)
    torch.save({k: t for k, t in model.state_dict().items() if "tracked" not in k}, "resnet.pth")
    encoder, model.fc = Origin("resnet.pth").encoder("group", 32, 3).eval(), torch.nn.Identity()
    scaled = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(images)
    torch.testing.assert_close(encoder(images), model(scaled))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--encoder=copy",
        "--encoder=copy/model.safetensors",
        "--encoder=timm/test_resnet --encoder_weights=copy/model.safetensors",
    ],
)
def test_a_copy_of_a_hub_model_trains_and_is_widened(flags, train):
    weights = timm.create_model("test_resnet").state_dict()
    Path("copy").mkdir()
    save_file(weights, "copy/model.safetensors")
    Path("copy/config.json").write_text(json.dumps({"architecture": "test_resnet"}))
    run = train(*flags.split(), "--data.image_size=16", "--data.channels=1", "--adapter=Frozen")
    found = fedssl.load_encoder(run).backbone.state_dict()
    torch.testing.assert_close(found.pop("conv1.0.weight"), weights["conv1.0.weight"].sum(1, True))
    assert all(tensor.equal(weights[name]) for name, tensor in found.items())


class Calling:
    def __reduce__(self):
        return Path.touch, (Path("called"),)


def test_unusable_weights_are_refused(tiny, refused):
    torch.save({"weight": Calling()}, "code.pt")
    save_file({"weight": torch.ones(2)}, "other.safetensors")
    for flags, words in {
        "--encoder=code.pt": "cannot read weights",
        "--encoder=missing.pth": "No such file",
        "--encoder=other.safetensors": "--encoder timm/NAME --encoder_weights",
        "--encoder=timm/test_resnet --encoder_weights=other.safetensors": "check --encoder_weights",
        "--encoder_weights=other.safetensors": "use --encoder timm/NAME",
        "--encoder=microsoft/resnet-50": "only timm/NAME and facebook/dinov2-small",
    }.items():
        assert words in refused(*tiny, *flags.split())
    assert not Path("called").exists()


def test_a_damaged_encoder_is_named(start):
    content = bytearray(Path(start).read_bytes())
    content[-9] ^= 1
    Path(start).write_bytes(content)
    with pytest.raises(fedssl.UsageError, match=r"start\.safetensors is damaged"):
        fedssl.load_encoder(start)
