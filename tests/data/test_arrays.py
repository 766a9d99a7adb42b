"""Examples that are no pictures keep their shape and their floats."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from grid import FLAGS, deploy, simulate
from helpers import SMALL, federation, fitted, identical, long, saved_weights, summary, table
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import fedssl
from fedssl.cli import main
from fedssl.flower.deployable import deployable, rehearse
from fedssl.options.layers import read_arguments

OWN = ["--encoder=test_arrays.make_encoder", "--views.transform=test_arrays.make_views"]


def make_encoder():
    return nn.Sequential(nn.Conv1d(2, 8, 9), nn.ReLU(), nn.AdaptiveAvgPool1d(2))


def make_views():
    return jittered


def jittered(signal):
    return signal + 0.1 * torch.randn_like(signal)


def signals(count=90):
    """Two leads of 100 values from -60 to 60 or so, whose frequency tells the class."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 3
    phases = rng.uniform(0, 7, (count, 2, 1)) + np.arange(100) * (labels[:, None, None] + 0.3)
    return (50 * np.sin(phases) + rng.normal(size=phases.shape)).astype(np.float32), labels


def in_given_order(data):
    names = [name for split in (data.train, data.val, data.test) for name in split.names]
    stored = torch.cat([split.pixels[:] for split in (data.train, data.val, data.test)])
    return stored[np.argsort([int(name.split()[-1]) for name in names])]


@given(
    shape=st.sampled_from([(12, 1000), (40, 101), (1, 40, 101), (3, 128), (700,), (2, 6, 8, 8)]),
    scale=st.sampled_from([1e-6, 1, 1e6]),
)
def test_arrays_are_stored_bit_for_bit(shape, scale):
    examples = scale * torch.rand(10, *shape)
    data = fedssl.ImageData(TensorDataset(examples, torch.arange(10) % 2))
    assert data.spec().shape == shape
    assert torch.equal(in_given_order(data), examples)


def test_a_tensor_a_tuple_and_files_are_read_alike():
    examples, labels = signals()
    np.save("plain.npy", examples.astype(np.float64))
    np.savez("named.npz", ecg=examples, y=labels[:, None], client=np.repeat([b"a", b"b"], 45))
    for source in (torch.from_numpy(examples), "plain.npy", (examples, labels), "named.npz"):
        data = fedssl.ImageData(source)
        assert np.array_equal(in_given_order(data), examples)
    assert data.classes == ["0", "1", "2"]
    assert data.train.labels.tolist() == [int(name.split()[-1]) % 3 for name in data.train.names]
    assert fedssl.ImageData("named.npz", sites=True).site_names == ["a", "b"]


@pytest.mark.parametrize("shape", [(12, 1000), (3, 1, 500)])
def test_long_signals_in_bytes_are_no_pictures(shape):
    examples = torch.randint(256, (10, *shape), dtype=torch.uint8)
    assert torch.equal(in_given_order(fedssl.ImageData(examples)), examples.float())


def test_hugging_faces_arrays_in_parquet_are_kept_too():
    examples = signals(10)[0]
    features = {"ecg": {"shape": [2, 100], "dtype": "float32", "_type": "Array2D"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"ecg": examples.tolist()}, metadata=metadata), "ecg.parquet")
    for cache in (False, True):
        train = fedssl.ImageData("ecg.parquet", cache=cache).train
        rows = [int(name.split()[1]) for name in train.names]
        assert np.array_equal(train.pixels, examples[rows])


@pytest.mark.parametrize(
    ("examples", "options", "shape"),
    [
        (torch.rand(10, 3, 16, 24), {}, (3, 16, 16)),
        (torch.rand(10, 16, 16), {}, (3, 16, 16)),
        (torch.randint(256, (10, 16, 24), dtype=torch.uint8), {}, (3, 16, 16)),
        (torch.rand(10, 16, 16, 5), {"channels": 5}, (5, 16, 16)),
        ([torch.rand(1, 16 + k, 16) for k in range(10)], {}, (3, 16, 16)),
    ],
)
def test_arrays_that_look_like_pictures_are_pictures(examples, options, shape):
    pixels = fedssl.ImageData(examples, **options).train.pixels
    assert (pixels.dtype, pixels.shape[1:]) == (torch.uint8, shape)


def test_the_user_can_decide_either_way():
    squares = torch.randn(10, 1, 16, 16)
    with pytest.raises(fedssl.UsageError, match="their shape to keep them as floats"):
        fedssl.ImageData(squares)
    assert torch.equal(in_given_order(fedssl.ImageData(squares, shape=(1, 16, 16))), squares)
    data = fedssl.ImageData(torch.rand(10, 40, 101), image_size=16)
    assert data.train.pixels.shape[1:] == (3, 16, 16)
    assert any("40 x 101 are scaled and rounded into pictures" in note for note in data.notes)


def with_one(odd):
    return [odd if row == 1 else torch.randn(2, 100) for row in range(100)]


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        ([torch.randn(2, 100 + k) for k in range(9)], {}, "2 x 10. and of 2 x 10.: crop or pad"),
        (with_one(torch.randn(2, 99)), {"shape": [2, 100]}, r"image 1 \(its shape is 2 x 99, not"),
        (with_one(torch.full((2, 100), torch.nan)), {}, r"image 1 \(it has values that are NaN"),
        (torch.randn(9, 50, dtype=torch.complex64), {}, "no array of 50 real numbers"),
        (torch.randn(9, 2, 50), {"shape": [2, 50], "image_size": 8}, "drop one"),
        ((torch.randn(9, 2, 50), torch.zeros(8)), {}, "9 examples, and 8 values of label"),
        ("demo", {"shape": [2, 50]}, "its shape is 32 x 32 x 3, not 2 x 50"),
    ],
)
def test_bad_arrays_are_named(source, options, complaint):
    with pytest.raises(fedssl.UsageError, match=complaint):
        fedssl.ImageData(source, **options)


def test_bad_files_are_named_and_no_pickle_is_loaded():
    np.savez("objects.npz", x=np.array([[{}]] * 4, dtype=object))
    np.savez("two.npz", train=np.ones((4, 9)), test=np.ones((4, 9)))
    Path("text.npz").write_text("no archive")
    for name, complaint in [("objects", "cannot read"), ("two", "one array"), ("text", "cannot")]:
        with pytest.raises(fedssl.UsageError, match=complaint):
            fedssl.ImageData(f"{name}.npz")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"views": None}, "built-in views are for pictures, and these are arrays of 2 x 100"),
        ({"views": lambda x: x / x.std()}, "values of size 35.. into values of size 0.9"),
        ({"views": lambda x: x.unfold(1, 10, 5)}, "turns 2 x 100 into 2 x 19 x 10"),
        ({"encoder": "tiny_cnn"}, "takes channels x height x width"),
        ({"encoder": lambda: nn.Conv1d(3, 4, 3)}, "cannot take inputs of 2 x 100"),
        ({"partition": fedssl.CovariateShift(clients=4)}, "rotates pictures"),
    ],
)
def test_what_is_only_for_pictures_is_refused(options, complaint):
    options = {"views": jittered, "encoder": make_encoder} | options
    method = fedssl.SimCLR(**SMALL | {"encoder": options.pop("encoder")})
    with pytest.raises(fedssl.UsageError, match=complaint):
        federation(fedssl.ImageData(signals()), method, **options)


def test_a_built_in_encoder_takes_spectrograms_unscaled():
    data = fedssl.ImageData(torch.randn(40, 1, 12, 20))
    encoder = fitted(data, rounds=1, views=lambda x: jittered(x)[..., 2:]).method.encoder.eval()
    examples = data.train.pixels
    torch.testing.assert_close(encoder(examples), encoder.backbone(examples))


@pytest.fixture
def flags(tiny):
    examples, labels = signals()
    np.savez("signals.npz", x=examples, label=labels)
    return ["train", *tiny, "--data.source=signals.npz", *OWN]


def test_signals_go_through_training_the_report_and_the_commands(flags, refused_command):
    assert main([*flags, "--out=run", "--report=true", "--method.user_verification=1"]) == 0
    assert summary("run")["probe/accuracy"] > 0.8
    assert Path("run/report.html").exists()
    examples, labels = signals()
    encoder = fedssl.load_encoder("run", encoder=make_encoder)
    expected = encoder.backbone(torch.from_numpy(examples)).flatten(1).detach().numpy()

    assert main(["embed", "run", OWN[0]]) == 0
    np.testing.assert_allclose(np.load("run/features.npz")["features"], expected, atol=1e-4)
    np.save("new.npy", examples)
    assert main(["predict", "run", OWN[0], "--data.source=new.npy"]) == 0
    assert np.mean([int(row["label"]) for row in table("predictions.csv")] == labels) > 0.8
    figures = fedssl.evaluate("run", encoder=OWN[0].partition("=")[2], shots=[1], finetune=1)
    assert figures["probe/accuracy"] == pytest.approx(summary("run")["probe/accuracy"])

    for command in ("audit", "suggest"):
        line = refused_command(command, "run", OWN[0], "--data.source=signals.npz")
        assert "pictures, and these are arrays" in line
    np.save("short.npy", examples[..., :50])
    line = refused_command("embed", "run", OWN[0], "--data.source=short.npy")
    assert "its shape is 2 x 50, not 2 x 100" in line


@pytest.mark.parametrize("more", [[], *long(["--centralized=true"])])
def test_a_run_on_signals_resumes_exactly(flags, more):
    assert main([*flags, *more, "--out=whole"]) == 0
    assert main([*flags, *more, "--out=halves", "--stop_after=1"]) == 0
    assert main(["train", "--resume=halves"]) == 0
    assert identical(saved_weights("whole"), saved_weights("halves"))


@pytest.mark.long
def test_a_deployment_on_signals_gives_the_weights_of_its_simulation(sites):
    examples, labels = signals()
    clients = np.array(["site1", "site10", "site2"]).repeat(30)
    np.savez("all.npz", x=examples, label=labels, client=clients)
    for settings in sites.nodes.values():
        own = clients == Path(settings["source"]).name
        settings["name"] = Path(settings["source"]).name
        settings["source"] += ".npz"
        np.savez(settings["source"], x=examples[own], label=labels[own])
    Path("mine.py").write_text(
        "import torch\n"
        "encoder = lambda: torch.nn.Conv1d(2, 4, 97)\n"
        "views = lambda: lambda signal: signal + torch.randn_like(signal)\n"
    )
    flags = ["--encoder=mine.encoder", "--views.transform=mine.views", "--data.classes=[0,1,2]"]
    flags += ["--data.image_size=null", "--data.shape=[2,100]", "--lr=1e-3"]
    terms = rehearse(deployable(read_arguments([*FLAGS, *flags])), ["a", "b", "c"])
    for settings in sites.nodes.values():
        settings["approved"] = [terms.bundle_hash]
    runs = deploy(sites, *flags), simulate(*flags, "--data.source=all.npz")
    torch.testing.assert_close(*map(saved_weights, runs))


@pytest.mark.long
def test_the_exported_encoder_takes_the_signals_as_they_are(flags):
    assert main([*flags, "--out=run"]) == 0
    assert main(["export", "run", OWN[0]]) == 0
    examples = signals()[0]
    (features,) = onnxruntime.InferenceSession("run/export/encoder.onnx").run(
        None, {"images": examples}
    )
    expected = fedssl.load_encoder("run", encoder=make_encoder)(torch.from_numpy(examples))
    np.testing.assert_allclose(features, expected.detach(), atol=1e-3)
    steps = json.loads(Path("run/export/preprocessing.json").read_text())
    assert steps["encoder.onnx"]["shape"] == [2, 100]
    assert main(["refit", "run", OWN[0], "--out=refit"]) == 0
    assert main(["inspect", *flags[1:]]) == 0


def test_floats_never_become_pictures_without_a_word():
    labels = torch.arange(20) % 2
    spectrograms = fedssl.ImageData((torch.rand(20, 3, 40, 101), labels))
    assert any("--data.shape 3,40,101" in note for note in spectrograms.notes)
    faint = torch.rand(20, 1, 16, 16) * 1e-3
    with pytest.raises(fedssl.UsageError, match="shape 1,16,16"):
        fedssl.ImageData((faint, labels))
    assert fedssl.ImageData((faint, labels), range="0,0.001").train.pixels.max() > 250
