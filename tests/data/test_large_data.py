"""The cache of decoded images, and training from it."""

import os
from pathlib import Path

import pytest
from helpers import identical, saved_weights, summary, write_classes

import fedssl
from fedssl.data import loading
from fedssl.data.pixels import MappedPixels


@pytest.fixture
def decoded(monkeypatch):
    """The files that were decoded."""
    files, decode = [], loading.decode
    monkeypatch.setattr(loading, "decode", lambda item, *r: files.append(item) or decode(item, *r))
    write_classes(Path("images"), classes=2, per_class=20)
    return files


def fingerprint(cache):
    return fedssl.ImageData("images", cache=cache, root="root").fingerprint()


def test_only_changed_files_are_decoded_again(decoded):
    assert fingerprint(cache=False) == fingerprint(cache=True)
    changed = Path("images/class0/3.png")
    before = changed.stat()
    changed.write_bytes(Path("images/class1/4.png").read_bytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    decoded.clear()
    again = fingerprint(cache=True)
    assert decoded == [str(changed)]
    assert again == fingerprint(cache=False)


@pytest.mark.parametrize(("file", "cut", "lost"), [("pixels", 1000, 2), ("index", 30, 2)])
def test_an_interrupted_cache_keeps_its_whole_images(decoded, file, cut, lost):
    expected = fingerprint(cache=True)
    (path,) = Path("root").rglob(file)
    os.truncate(path, path.stat().st_size - cut)
    decoded.clear()
    assert fingerprint(cache=True) == expected
    assert len(decoded) == lost


@pytest.mark.slow
@pytest.mark.parametrize("partition", ["IID", "CovariateShift"])
def test_training_from_the_disk_equals_training_from_memory(train, monkeypatch, partition):
    resident, ahead = train(f"--partition={partition}", out="resident"), []
    monkeypatch.setattr(loading, "_RESIDENT_BYTES", 0)
    prefetch = MappedPixels.prefetch
    monkeypatch.setattr(MappedPixels, "prefetch", lambda *a: ahead.append(prefetch(*a).result()))
    mapped = train(f"--partition={partition}", "--data.cache=true")
    assert identical(saved_weights(mapped), saved_weights(resident))
    assert summary(mapped)["probe/accuracy"] == summary(resident)["probe/accuracy"]
    assert len(ahead) == 2  # each round's second client
    assert min(ahead) >= 16 * 3 * 16**2


@pytest.mark.slow
def test_224_pixels_train_with_the_imagenet_stem_and_blur(train):
    flags = ["--encoder=resnet18", "--data.limit=2", "--partition.clients=1", "--rounds=1"]
    flags += ["--clients_per_round=1", "--server=FedAvg", "--classifier.enabled=false"]
    encoder = fedssl.load_encoder(train("--config=configs/parts/large_images.yaml", *flags))
    assert (encoder.image_size, encoder.backbone.conv1.kernel_size) == (224, (7, 7))


@pytest.mark.slow
def test_a_baseline_reads_only_the_images_that_it_samples(train, monkeypatch):
    flags = ["--config=configs/baselines/featarc.yaml", "--algorithm.images=3", "--rounds=4"]
    resident = train(*flags, "--partition=CovariateShift", out="resident")
    monkeypatch.setattr(loading, "_RESIDENT_BYTES", 0)
    sizes, read = [], MappedPixels.__getitem__
    monkeypatch.setattr(
        MappedPixels, "__getitem__", lambda *a: sizes.append(len(r := read(*a))) or r
    )
    mapped = train(*flags, "--partition=CovariateShift")
    assert identical(saved_weights(mapped), saved_weights(resident))
    assert 3 in sizes
