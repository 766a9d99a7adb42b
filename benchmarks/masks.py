"""Our rows in the table of masks: `python -m benchmarks.masks "[CELLS, ULTRASOUND, STREETS]"`."""

import contextlib
import io
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from PIL import Image

import fedssl
from benchmarks.adapt import summed_up
from benchmarks.mask_sets import MASKS, VALUES, draw, mask_file, mean_iou
from fedssl.cli import main as command
from fedssl.data.decoding import decode
from fedssl.data.levels import Levels
from fedssl.evaluation import patches
from fedssl.evaluation.features import evaluating
from fedssl.models.segmenter import Segmenter

_SITES, _UNLABELLED = 3, 40
_VARIANTS = {
    "plain": [],
    "gated": ["--secure_aggregation=true"],
    "self-trained": ["--classifier.self_training=1"],
}


def main(
    sources: list[Path],
    seeds: tuple[int, ...] = (0, 1, 2),
    flags: str = "",
    tuning: bool = False,
    variants: tuple[str, ...] = tuple(_VARIANTS),
) -> None:
    """Deals each draw's 20 masks to three sites, and scores masks at the images' own sizes.

    Args:
        sources: Folders that are named cells, ultrasound or streets.
        seeds: Those of the draws, which are the U-Net's.
        flags: More flags of train.
        tuning: Whether to score on the first draw's validation images, as one must to choose
            settings.
        variants: Which of plain, gated and self-trained. Only the first is timed.
    """
    for source in sources:
        models, seconds = {}, []
        for seed in seeds:
            patches.clear_cache()
            for variant in variants:
                start = time.process_time()
                models[variant, seed] = _trained(
                    source, seed, [*flags.split(), *_VARIANTS[variant]]
                )
                seconds += [time.process_time() - start] * (variant == variants[0])
        first, start = draw(source, seeds[0]), time.process_time()
        files = first.val if tuning else first.test
        predicted = dict(zip(files, (_predicted(models, file) for file in files), strict=True))
        scores = defaultdict(list)
        for key in models:
            scores[key[0]].append(mean_iou(source, ((f, own[key]) for f, own in predicted.items())))
        for variant, ious in scores.items():
            print(f"{source.name}, {variant}: IoU {summed_up(ious)} {np.round(ious, 1)}")
        each = (time.process_time() - start) / len(files)
        print(f"{summed_up(seconds)} s to train; {each:.2f} s an image for all heads", flush=True)


def _trained(source: Path, seed: int, flags: list[str]) -> Segmenter:
    """Runs the guide's command, with nothing in a cache."""
    with tempfile.TemporaryDirectory() as name:
        images = draw(source, seed)
        for number, image in enumerate(images.outlined + images.others[:_UNLABELLED]):
            files = {"images": image} | ({"masks": mask_file(image)} if number < MASKS else {})
            for kind, file in files.items():
                link = Path(name, f"sites/site{number % _SITES}", kind, f"{number}{file.suffix}")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.resolve())
        arguments = (
            f"train --config=configs/masks.yaml --data.source={name}/sites --out={name}/run "
            f"--data.root={name} --data.cache=false --data.test_fraction=0 --data.group=none "
            "--report=false --wandb.mode=disabled"
        )
        with contextlib.redirect_stdout(io.StringIO()):
            classes = f"--data.classes={VALUES[source.name]}"
            assert command([*arguments.split(), classes, *flags]) == 0
        model = fedssl.load_classifier(f"{name}/run")
        assert isinstance(model, Segmenter)
        return model


def _predicted(models: dict[tuple[str, int], Segmenter], file: Path) -> dict[object, np.ndarray]:
    """As `predict --maps` does, but all heads share the one frozen encoder's tokens."""
    first, found = next(iter(models.values())), dict[object, np.ndarray]()
    pixels = decode(str(file), str(file), first.encoder.image_size, Levels(fit="stretch"))
    image, size = torch.from_numpy(pixels) / 255, Image.open(file).size[::-1]
    tokens = patches.tokens_of(first.encoder, image, first.token_depths).float()
    for key, model in models.items():
        with evaluating(model):
            chances = model.from_tokens(tokens[None], image[None])["chances"]
        scaled = F.interpolate(chances, size, mode="bilinear", antialias=True)
        found[key] = scaled[0].max(dim=0).indices.to(torch.int16).numpy()
    return found


if __name__ == "__main__":
    auto_cli(main)
