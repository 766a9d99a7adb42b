"""Any module of the user's as the encoder, from Python and from a flag."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from helpers import federation, identical, saved_weights, summary, trainer
from safetensors.torch import load_file
from torch import nn
from torchvision.transforms import v2

import fedssl
from fedssl.cli import main
from fedssl.methods.optimizers import make_optimizer
from fedssl.site.tape import is_pure

NARROW = {"hidden_dim": 16, "projection_dim": 8}
MODULE = '''
import pathlib

import torch
from torch import nn

pathlib.Path("imported").touch()


class Net(nn.Module):
    """Has what built-in encoders lack: a `view`, dropout as a function, and maps as its output."""

    def __init__(self, width=6):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, width, 3, 2), nn.BatchNorm2d(width)
        self.mix = nn.LazyLinear(5)

    def forward(self, images):
        maps = self.norm(self.conv(images)).tanh()
        rows = maps.view(len(maps), -1, maps.shape[-1] ** 2)
        return self.mix(nn.functional.dropout(rows, 0.1, self.training))


def make():
    return Net()


def wider():
    return Net(7)


def needs(width):
    return Net(width)


def nothing():
    pass


def for_grey():
    return nn.Conv2d(1, 4, 3)


def recurrent():
    return nn.Sequential(nn.Flatten(2), nn.GRU(256, 4))


instance, number = nn.Sequential(nn.Flatten(), nn.Linear(768, 4)), 3
'''


@pytest.fixture(autouse=True)
def net(isolated):
    Path("net.py").write_text(MODULE)


def forget_the_module():
    del sys.modules["net"]
    Path("imported").unlink()


def trained_module(run):
    """The oracle: the user's own class with the stored tensors, and no code of fedssl."""
    module = sys.modules["net"].make()
    module.load_state_dict(load_file(run / "encoder.safetensors"))
    return module.eval()


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 4))


@pytest.mark.slow
def test_every_command_opens_the_run_once_it_is_given_the_code(train, image_folder, data):
    run, code = train("--encoder=net.make", "--report=true"), "--encoder=net.make"
    assert (run / "code/net.py").read_text() == MODULE
    images = data.test.pixels / 255
    expected = trained_module(run)(images).flatten(1)
    loaded = fedssl.load_encoder(run, encoder=sys.modules["net"].make)
    assert torch.equal(loaded(images), expected)
    assert loaded.feature_dim == 6 * 5

    assert main(["evaluate", str(run), code, "--shots=[]", "--out=own.json"]) == 0
    figures = json.loads(Path("own.json").read_text())
    assert figures["probe/accuracy"] == pytest.approx(summary(run)["probe/accuracy"])
    first_round = next(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    assert figures["untrained/probe/accuracy"] == pytest.approx(
        float(first_round["probe/accuracy"])
    )

    assert main(["export", str(run), code]) == 0
    session = onnxruntime.InferenceSession(run / "export/encoder.onnx")
    exported = session.run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(exported, expected.detach(), atol=1e-5)

    predictions = fedssl.predict(run, image_folder, encoder=sys.modules["net"].make)
    assert len(predictions) == 90
    assert main(["embed", str(run), code, "--out=features.npz"]) == 0
    assert main(["refit", str(run), code, "--out=refitted", "--report=false"]) == 0
    refitted = fedssl.load_classifier("refitted", encoder="net.make")
    assert torch.equal(refitted.encoder(images), expected)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["evaluate", "export", "embed", "predict", "refit", "suggest"])
def test_no_stored_file_makes_a_command_import_code(train, refused_command, command, tiny):
    run = train("--encoder=net.make", "--rounds=1")
    forget_the_module()
    source = tiny[:1] if command == "predict" else []
    assert "give --encoder net.make" in refused_command(command, run, *source)
    assert not Path("imported").exists()


def test_other_code_than_was_trained_is_refused(train, refused_command):
    run = train("--encoder=net.make", "--rounds=1")
    assert "conv.bias" in refused_command("evaluate", run, "--encoder=net.wider")
    with pytest.raises(fedssl.UsageError, match="never imports code"):
        fedssl.load_encoder(run)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("net.missing", "cannot be imported"),
        ("net.number", "is a int"),
        ("net.needs", "takes no arguments"),
        ("net.nothing", "returned a NoneType"),
        ("net.for_grey", "cannot take inputs of 3 x 16 x 16"),
        ("net.recurrent", "gives tuple"),
        ("os.getcwd", "Python's own library"),
    ],
)
def test_code_that_gives_no_encoder_is_refused_in_one_line(refused, tiny, name, words):
    assert words in refused(*tiny, f"--encoder={name}", "--out=run")
    assert not Path("run/config.yaml").exists()


def test_a_module_that_a_flag_names_starts_every_run_afresh(train):
    first, second = (train("--encoder=net.instance", out=out) for out in ("first", "second"))
    assert identical(saved_weights(first), saved_weights(second))


def test_a_run_can_start_from_another_runs_module(train):
    first = train("--encoder=net.make")
    flags = "--encoder=net.make", f"--encoder_weights={first}", "--adapter=Frozen", "--rounds=1"
    second = train(*flags, out="second")
    assert identical(*(load_file(run / "encoder.safetensors") for run in (first, second)))


def test_a_function_gives_the_weights_of_a_method_that_builds_the_same_module(data):
    class Building(fedssl.SimCLR):
        def build(self, spec):
            self.spec, self.encoder = spec, linear()
            self.projector = self.make_projector(4)
            self.verifier = self.label_head = None

    modules = [
        federation(data, m) for m in (fedssl.SimCLR(encoder=linear, **NARROW), Building(**NARROW))
    ]
    for module in modules:
        trainer(2).fit(module)
    ours, theirs = (module.method.encoder for module in modules)
    assert identical(ours.backbone.state_dict(), theirs.state_dict())


def test_a_module_trains_in_place_and_resumes_from_its_script(data):
    def run(out, seed, **options):
        torch.manual_seed(seed)
        method = fedssl.BYOL(encoder=(module := linear()), **NARROW)
        fedssl.Run(federation(data, method), rounds=3, out=out, report=False, **options).fit()
        return module

    whole = run("whole", seed=1)
    assert identical(whole.state_dict(), load_file("whole/encoder.safetensors"))
    run("paused", seed=1, stop_after=1)
    run("paused", seed=2, resume=True)  # the script's module starts with other weights now
    assert identical(saved_weights("paused"), saved_weights("whole"))
    assert yaml.safe_load(Path("whole/config.yaml").read_text())["encoder"] == "<Python Sequential>"

    blank = linear()
    before = {name: tensor.clone() for name, tensor in blank.state_dict().items()}
    loaded = fedssl.load_encoder("whole", encoder=blank)
    assert identical(loaded.backbone.state_dict(), whole.state_dict())
    assert identical(blank.state_dict(), before)
    untrained = fedssl.load_encoder("whole", encoder=whole).untrained()
    assert not identical(untrained.backbone.state_dict(), whole.state_dict())


def test_edited_code_never_gets_the_features_that_were_cached_for_its_weights(train):
    def accuracy_with(ending, out):
        Path("net.py").write_text(MODULE.replace(".tanh()", ending))
        sys.modules.pop("net", None)
        flags = "--encoder=net.make", "--pretrained=true", "--adapter=Frozen", "--rounds=1"
        return summary(train(*flags, out=out))["classifier/accuracy"]

    chance = 1 / 3
    assert accuracy_with(".tanh()", "seeing") > chance + 0.1
    assert accuracy_with(".tanh() * 0", "blind") == pytest.approx(chance)


def test_unknown_layers_take_no_shortcut_that_needs_a_pure_encoder():
    class Noisy(nn.Module):
        def forward(self, images):
            return images + torch.randn_like(images)

    assert is_pure(linear())
    assert not is_pure(nn.Sequential(Noisy(), linear()))


@pytest.mark.parametrize("convolution", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_a_convolution_over_any_number_of_axes_decays_and_is_adapted(convolution):
    def network():
        return nn.Sequential(convolution(2, 4, 3), nn.GroupNorm(1, 4), convolution(4, 4, 3))

    decaying, _ = make_optimizer("sgd", net := network(), 0.1, 0, weight_decay=0.5).param_groups
    assert list(map(id, decaying["params"])) == [id(net[0].weight), id(net[2].weight)]
    for adapter, trained in [(fedssl.LastBlocks(1), 2), (fedssl.LoRA(rank=2), 2)]:
        adapter.adapt(net := network())
        assert sum(parameter.requires_grad for parameter in net.parameters()) == trained


def fit(data, encoder, method=fedssl.SimCLR, out="run", views=None, **options):
    module = federation(data, method(encoder=encoder, **NARROW, **options), views=views)
    fedssl.Run(module, rounds=1, out=out, report=False, measures=[]).fit()
    return module.method.encoder.eval()


class Shuffled(nn.Module):
    """Draws a tensor that its state dict lacks."""

    def __init__(self):
        super().__init__()
        self.linear, self.order = linear(), torch.randperm(4) + 1

    def forward(self, images):
        return self.linear(images) * self.order


def test_random_tensors_outside_the_state_dict_are_drawn_again(data):
    images = torch.rand(3, 3, 16, 16)
    trained = fit(data, Shuffled)
    for seed in range(3):
        torch.manual_seed(seed)
        assert torch.equal(fedssl.load_encoder("run", encoder=Shuffled)(images), trained(images))


def test_code_that_computes_another_network_from_the_same_weights_is_refused(data):
    fit(data, linear)
    with pytest.raises(fedssl.UsageError, match="other features"):
        fedssl.load_encoder("run", encoder=lambda: linear().append(nn.Sigmoid()))


def test_a_module_that_is_random_in_eval_mode_still_opens(data):
    class Sampling(nn.Sequential):
        def forward(self, images):
            return super().forward(images) + torch.randn(4)

    fit(data, lambda: Sampling(*linear()))
    assert fedssl.load_encoder("run", encoder=lambda: Sampling(*linear())).feature_dim == 4


def test_a_module_may_change_its_input_in_place():
    class InPlace(nn.Module):
        def forward(self, images):
            return images.sub_(0.5)

    method = fedssl.SimCLR(encoder=InPlace, **NARROW)
    method.build(fedssl.DataSpec(image_size=4))
    method(images := torch.ones(2, 3, 4, 4))
    assert images.eq(1).all()


def test_a_module_that_an_earlier_run_froze_is_refused(data):
    fit(data, module := linear(), adapter=fedssl.Frozen())
    with pytest.raises(fedssl.UsageError, match="earlier run"):
        fit(data, module, out="second")


def spectrally_normed():
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(768, 4)))


def test_a_parametrised_layer_is_stored_as_it_is(data):
    images, trained = torch.rand(3, 3, 16, 16), fit(data, spectrally_normed)
    loaded = fedssl.load_encoder("run", encoder=spectrally_normed)
    torch.testing.assert_close(loaded(images), trained(images))


def tied():
    module = nn.Sequential(*linear(), nn.Linear(4, 4), nn.Linear(4, 4))
    module[3].weight = module[2].weight
    return module


def with_causal_mask():
    (module := linear()).register_buffer("mask", torch.full((2,), -torch.inf))
    return module


class Replacing(fedssl.SimCLR):
    def build(self, spec):
        super().build(spec)
        self.encoder = linear()


NORMALISING = v2.Compose(
    [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.2])]
)


@pytest.mark.parametrize(
    ("encoder", "options", "words"),
    [
        (tied, {"adapter": fedssl.LoRA()}, "tied weights"),
        (spectrally_normed, {"adapter": fedssl.LoRA()}, "spectral"),
        (lambda: nn.GroupNorm(1, 3), {"adapter": fedssl.LoRA()}, "no linear"),
        (with_causal_mask, {}, "mask of .* persistent=False"),
        (linear, {"method": fedssl.DINO}, "cannot take inputs of 3 x 8 x 8"),
        (lambda: nn.Conv2d(3, 1, 1), {"views": fedssl.Views(size=8)}, "64 features for views"),
        (linear, {"method": Replacing, "views": NORMALISING}, "Normalize cannot reach"),
    ],
)
def test_what_would_go_wrong_in_training_is_refused_before_it(data, encoder, options, words):
    with pytest.raises(fedssl.UsageError, match=words):
        fit(data, encoder, **options)


@pytest.mark.slow
def test_a_distillation_resumes_with_its_teachers_code(train):
    run, code = train("--encoder=net.make", "--rounds=1"), "--encoder=net.make"
    flags = ["--rounds=2", "--stop_after=1", "--report=false", "--out=small"]
    assert main(["distil", str(run), code, *flags]) == 0
    assert main(["train", "--resume=small", code]) == 0
    assert summary("small")["round"] == 2
