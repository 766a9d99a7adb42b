"""The figures of docs/results/few-labels.md: `python -m benchmarks.adapt`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli

import fedssl
from benchmarks.few_labels import (
    EXAMPLE,
    ROOT,
    TEST_IMAGES,
    Dealt,
    accuracy,
    features_of,
    guides_encoder,
    guides_settings,
    summed_up,
)
from fedssl.cli import main
from fedssl.evaluation.features import embed
from fedssl.heads.settings import Settings
from fedssl.models import portable
from fedssl.models.origin import Origin
from fedssl.reporting.tables import render
from fedssl.storage import RunRecord

_ROWS: dict[str, dict[str, object]] = {
    "frozen": {"spectral": False, "self_training": 0},
    "self-trained": {"spectral": False},
    "guide": {},
    "gated": {"is_gated": True},
}
_QUIET = "--report=false", "--wandb.mode=disabled"


def heads(
    sources: list[str],
    labels: int = 5,
    rows: tuple[str, ...] = ("frozen", "self-trained", "guide"),
    seeds: tuple[int, ...] = (0, 1, 2),
    images: int = 2000,
    sites: bool = False,
) -> None:
    """The test accuracy of the guide's head and of its controls, all on the same features.

    Args:
        sources: Labelled sets, as --data.source.
        labels: How many images of each class have their label.
        rows: Which heads: frozen, self-trained, guide or gated.
        seeds: Each has its own sites and labels.
        images: How many training images.
        sites: Whether the sources have sites of their own, which they then keep.
    """
    settings = guides_settings(encoder := guides_encoder())
    for source in sources:
        features = features_of(source, encoder, images, sites)
        dealt = [Dealt.of(features, labels, seed) for seed in seeds]
        _show(source, "scikit-learn", [own.scikit_learn() for own in dealt])
        for row in rows:
            _show(source, row, [own.accuracy(settings, **_ROWS[row]) for own in dealt])


def precision(source: str, images: int = 200) -> None:
    """How a head on bf16 features does on float32 ones, and the time that each takes."""
    features = features_of(source, encoder := guides_encoder(), 2000)
    fitted, found = Dealt.of(features, 5, 0).fit(guides_settings(encoder)), []
    pixels, labels = features.data.test.pixels, features.data.test.labels[:images]
    for in_bf16 in (True, False):
        start = time.process_time()
        found.append(embed(encoder, pixels, torch.arange(images), in_bf16))
        milliseconds = 1000 * (time.process_time() - start) / images
        print(f"bf16 {in_bf16} | {accuracy(fitted, found[-1], labels):.1f} | {milliseconds:.0f} ms")
    guesses = [fitted.head(own).argmax(1) for own in found]
    print(f"{int((guesses[0] != guesses[1]).sum())} of {images} guesses differ")


def styles(source: str, labels: int = 5, seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    """Self-training at four sites that show their images as they are, as edges, as negatives and
    with noise. It is scored on the unlabelled images, with 8 blocks of DINOv2 at 84 pixels."""
    encoder = Origin("facebook/dinov2-small", True, blocks=[8]).encoder("group", 84, 3)
    features = features_of(source, encoder, 2000, has_sites=True)
    train, rows = features.data.train, torch.arange(len(features.data.train))
    owners = rows % 4
    pixels = torch.stack(list(_restyled(train.pixels[rows].float(), owners))).clamp(0, 255).byte()
    features.fill("train", rows, found := embed(encoder, pixels, in_bf16=features.in_bf16))
    kinds = {"ridge": Settings(), "self-trained": Settings(self_training=20)}
    kinds["evened"] = replace(kinds["self-trained"], has_sites=True)
    dealt = [replace(Dealt.of(features, labels, seed), owners=owners) for seed in seeds]
    for name, settings in kinds.items():
        fits = [(own.fit(settings), ~torch.isin(rows, own.known)) for own in dealt]
        for part, is_in in {
            "all": owners >= 0,
            **{f"site {k}": owners == k for k in range(4)},
        }.items():
            scores = [accuracy(f, found[is_in & own], train.labels[is_in & own]) for f, own in fits]
            _show(name, part, scores)


def distil(source: str, out: str = "runs/distil", flags: str = "") -> None:
    """The guide's `train` on sites with 5 labels a class, and then `distil`, with their CPU times.

    Args:
        source: A labelled set, as --data.source.
        out: The folder of the site folders and the runs.
        flags: More flags of `distil`.
    """
    folder = Path(out, Path(source).name)
    if not (sites := folder / "sites").exists():
        EXAMPLE["main"](source, str(folder / "dealt"), labels=5, images=2000)
        for file in (folder / "dealt").glob("*/test/*/*.png"):
            if int(file.stem) >= TEST_IMAGES:
                file.unlink()
        (folder / "dealt").rename(sites)
    commands = {
        "teacher": ["train", f"--config={ROOT}/configs/adapt.yaml", f"--data.source={sites}"],
        "student": ["distil", str(folder / "teacher"), *flags.split()],
    }
    table = [["", "accuracy", "MB", "CPU seconds"]]
    for name, command in commands.items():
        start, run = time.process_time(), folder / name
        if not run.exists():
            assert main([*command, f"--out={run}", *_QUIET]) == 0
        score = 100 * RunRecord(run).results["classifier/accuracy"]
        size = (run / "classifier.safetensors").stat().st_size / 1e6
        table.append([name, f"{score:.1f}", f"{size:.1f}", f"{time.process_time() - start:.0f}"])
    print(render(table, "markdown"))


def onnx(runs: list[str], repeats: int = 20) -> None:
    """The size of each run's classifier as ONNX, and its time for one image on one core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for run in runs:
        model = fedssl.load_classifier(run)
        portable.write_onnx(model, file := Path(run, "timed.onnx"))
        session = onnxruntime.InferenceSession(file, options)
        image, times = {"images": torch.rand(1, *model.encoder.input_shape).numpy()}, []
        for _ in range(repeats):
            start = time.process_time()
            session.run(None, image)
            times.append(1000 * (time.process_time() - start))
        print(f"{run} | {file.stat().st_size / 1e6:.1f} MB | {sorted(times)[repeats // 2]:.2f} ms")
        file.unlink()


def _restyled(images: torch.Tensor, styles: torch.Tensor) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    for image, style in zip(images, styles.tolist(), strict=True):
        grey = image.mean(0, keepdim=True)
        edges = (grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)).abs()
        noisy = 0.6 * F.avg_pool2d(image, 3, 1, 1) + 25 * torch.randn(
            image.shape, generator=generator
        )
        yield [image, (255 - 6 * edges).expand_as(image), (255 - image) // 86 * 110, noisy][style]


def _show(source: str, row: str, scores: list[float]) -> None:
    print(Path(source).name, row, summed_up(scores), sep=" | ", flush=True)


if __name__ == "__main__":
    auto_cli([heads, precision, styles, distil, onnx])
