import pytest
import torch
from helpers import SMALL, built, federation, fitted, identical, rows, state, trainer, watched
from safetensors.torch import load_file
from torch import nn

import fedssl
from fedssl.models import Encoder, save_encoder
from fedssl.models.adapters.base import blocks_of
from fedssl.models.adapters.lora import merged
from fedssl.models.encoders import sync_batch_norm
from fedssl.models.freezing import frozen_tensors
from fedssl.run.roles import ROLES
from fedssl.site.weights import weights_of

METHODS = [
    c for c in ROLES["method"].built_in.values() if c.__module__.startswith("fedssl.methods")
]


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("small_cnn", 3, "backbone.6"),
        ("resnet18", 8, "backbone.layer4.1"),
        ("tiny_vit", 4, "backbone.blocks.3"),
        ("timm/resnet50", 16, "backbone.layer4.2"),
        ("timm/test_vit", 6, "backbone.blocks.5"),
    ],
)
def test_blocks_are_the_residual_or_transformer_blocks(name, count, last):
    encoder = Encoder(name)
    found = list(blocks_of(encoder))
    assert (len(found), found[-1]) == (count, encoder.get_submodule(last))


@pytest.mark.parametrize("adapter", [fedssl.LoRA(2), fedssl.LastBlocks(1)], ids=["LoRA", "last"])
@pytest.mark.parametrize("cls", METHODS)
def test_every_method_trains_the_adapter_and_nothing_frozen(cls, adapter, image_folder):
    data = fedssl.ImageData(image_folder, limit=16, label_fraction=cls is fedssl.Supervised)
    encoder = "tiny_vit" if cls is fedssl.MAE else "tiny_cnn"
    method = cls(**SMALL | {"encoder": encoder}, adapter=adapter, norm="batch", weight_decay=0.1)
    module = federation(data, method)
    frozen = {name: tensor.clone() for name, tensor in frozen_tensors(method).items()}
    before = state(method.encoder)
    trainer(1).fit(module)
    assert frozen
    for model in (method, module.client_trainers[0].model):
        assert identical(frozen_tensors(model), frozen)
    assert not identical(state(method.encoder), before)


def test_the_mean_of_lora_factors_is_the_mean_of_the_clients_weights(data):
    algorithm = fedssl.Average(weighting="equal")
    visits = watched(algorithm)
    method = fedssl.SimCLR(**SMALL, adapter=fedssl.LoRA(2))
    fitted(data, method, rounds=1, algorithm=algorithm, server=fedssl.FedAvg())
    name = "encoder.backbone.3.weight"
    ends = [visit.model.get_submodule("encoder.backbone.3").weight for visit in visits]
    assert (ends[0] - ends[1]).abs().max() > 1e-4
    torch.testing.assert_close(merged(method.state_dict())[name], sum(ends) / 2)


def test_frozen_tensors_are_in_no_message_state_or_optimiser(train):
    run = train("--adapter=LoRA", "--adapter.rank=2", "--method=BYOL", "--norm=batch")
    checkpoint = torch.load(run / "last.ckpt", weights_only=True)
    sent = [
        tensor
        for name, tensor in checkpoint["state_dict"].items()
        if not name.startswith("method.target") and ("encoder" not in name or name.endswith(".B"))
    ]
    assert rows(run)[-1]["comm/bytes_down"] == 2 * sum(tensor.nbytes for tensor in sent)
    for file in (run / "clients").iterdir():
        assert all(name.endswith(".B") for name in load_file(file) if "backbone" in name)
    moments = checkpoint["optimizer_states"][0]["state"].values()
    assert sum(each["exp_avg"].numel() for each in moments) <= sum(t.numel() for t in sent)
    assert [("comm/frozen_bytes" in row) for row in rows(run)] == [False, True, False]


@pytest.mark.parametrize("name", ["tiny_cnn", "cct", "timm/test_vit", "timm/test_convnext"])
def test_lora_starts_as_the_encoder_and_exports_merged(name):
    encoder, images = Encoder(name).eval(), torch.rand(2, 3, 32, 32)
    before = encoder(images)
    fedssl.LoRA(4).adapt(encoder)
    torch.testing.assert_close(encoder(images), before)
    for factor in (p for p in encoder.parameters() if p.requires_grad):
        nn.init.normal_(factor, std=0.01)
    save_encoder(encoder, "encoder.safetensors")
    assert not torch.allclose(encoder(images), before, atol=1e-3)
    torch.testing.assert_close(fedssl.load_encoder(".")(images), encoder(images))


def test_an_adapted_run_resumes_exactly_and_keeps_its_adapter(train, refused):
    flags = ["--adapter=LoRA", "--adapter.rank=2", "--method=MoCo"]
    whole, paused = train(*flags, out="whole"), train(*flags, "--stop_after=1")
    assert "--adapter cannot change" in refused(f"--resume={paused}", "--adapter=Full")
    assert fedssl.cli.main(["train", f"--resume={paused}"]) == 0
    assert identical(state(fedssl.load_encoder(paused)), state(fedssl.load_encoder(whole)))


def test_a_frozen_encoder_sees_each_image_once(train, monkeypatch):
    seen, forward = [], Encoder.forward
    monkeypatch.setattr(Encoder, "forward", lambda e, x: seen.append(len(x)) or forward(e, x))
    run = train("--adapter=Frozen", "--eval_every=1")
    assert sum(seen) == 90
    assert rows(run)[-1]["comm/bytes_up"] == 0


def test_batch_norm_stays_frozen_once_it_is_synchronised():
    method = built(fedssl.SimCLR, norm="batch", frozen_statistics=True)
    names = weights_of(method).keys()
    sync_batch_norm(method.encoder)
    layers = [m for m in method.train().modules() if isinstance(m, nn.SyncBatchNorm)]
    assert weights_of(method).keys() == names
    assert [layer.training for layer in layers] == [False] * 3


def test_privacy_covers_an_encoder_whose_statistics_are_frozen(train):
    run = train("--norm=batch", "--method.frozen_statistics", "--privacy.noise_multiplier=1")
    assert rows(run)[-1]["privacy/epsilon"] > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--adapter=LastBlocks --adapter.blocks=4", "the encoder's 3"),
        ("--adapter=LoRA --adapter.rank=0", "--adapter.rank must be"),
        ("--adapter.rank=4", "LoRA has rank"),
        ("--adapter=Frozen --centralized", "nothing to train"),
    ],
)
def test_mistakes_are_refused(flags, words, tiny, refused):
    assert words in refused(*tiny, *flags.split())
