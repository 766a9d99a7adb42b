"""The baseline for masks: `python -m benchmarks.unet "[CELLS, ULTRASOUND, STREETS]"`.

It needs `pip install segmentation-models-pytorch`.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.mask_sets import VALUES, classes_in, draw, mask_file, mean_iou

_RATES = 3e-4, 1e-3, 3e-3
_BATCH = 4
# Cells are small and have no up or down. The others keep their shape.
_SIZES = {"cells": (160, 160), "ultrasound": (192, 256), "streets": (224, 288)}


def main(
    sources: list[Path],
    seeds: tuple[int, ...] = (0, 1, 2),
    seconds: float = 90,
    balance: float = 0,
    rates: tuple[float, ...] = _RATES,
) -> None:
    """Trains a U-Net with a pretrained ResNet-18 on each draw's masks, pooled.

    Args:
        sources: Folders that are named cells, ultrasound or streets.
        seeds: Those of the draws.
        seconds: The CPU time of each training. The rate is chosen by runs a third as long, on the
            first draw's validation images.
        balance: A class's pixels weigh its share to the power of minus this, as in --task.balance.
        rates: Those to choose among.
    """
    for source in sources:
        first, tried = draw(source, seeds[0]), dict.fromkeys(rates, 0.0)
        for rate in rates if rates[1:] else ():
            model, _ = _trained(source, first.outlined, rate, seconds / 3, seeds[0], balance)
            tried[rate] = mean_iou(source, _predicted(model, source, first.val))
        rate = max(tried, key=tried.__getitem__)
        print(f"{source.name}: validation IoU by rate {tried}", flush=True)
        for seed in seeds:
            images = draw(source, seed)
            model, steps = _trained(source, images.outlined, rate, seconds, seed, balance)
            start = time.process_time()
            iou = mean_iou(source, _predicted(model, source, images.test))
            each = (time.process_time() - start) / len(images.test)
            print(
                f"{source.name}, draw {seed}: IoU {iou:.1f} after {steps} steps in {seconds:.0f} s;"
                f" {each:.3f} s to predict an image",
                flush=True,
            )


def _trained(
    source: Path, files: list[Path], rate: float, seconds: float, seed: int, balance: float
) -> tuple[nn.Module, int]:
    """Minimises cross-entropy plus Dice's loss by AdamW, whose schedule follows the CPU time."""
    torch.manual_seed(seed)
    values, size = VALUES[source.name], _SIZES[source.name]
    model = smp.Unet("tu-resnet18.a1_in1k", encoder_weights=True, classes=len(values))
    model = model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=-1)
    pairs = [
        (_pixels(file), tv_tensors.Mask(classes_in(mask_file(file), values))) for file in files
    ]
    pixels = torch.cat([mask[mask >= 0] for _, mask in pairs]).bincount(minlength=len(values))
    weights = (pixels + 1.0) ** -balance
    augment = v2.Compose(
        [
            v2.RandomResizedCrop(size, scale=(0.5, 1), ratio=_ratios(size)),
            v2.RandomHorizontalFlip(),
            v2.RandomVerticalFlip(0.5 * (source.name == "cells")),
            v2.ColorJitter(0.2, 0.2, 0.2),
        ]
    )
    start, steps, waiting = time.process_time(), 0, list[int]()
    while (done := (time.process_time() - start) / seconds) < 1:
        waiting = waiting or torch.randperm(len(pairs)).tolist()
        rows, waiting = waiting[:_BATCH], waiting[_BATCH:]
        images, masks = map(torch.stack, zip(*(augment(*pairs[row]) for row in rows), strict=True))
        optimizer.param_groups[0]["lr"] = rate * min(0.05 + done / 0.1, (1 - done) / 0.9)
        logits = _logits(model, images)
        (F.cross_entropy(logits, masks, weights, ignore_index=-1) + dice(logits, masks)).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return model.eval(), steps


@torch.no_grad()
def _predicted(
    model: nn.Module, source: Path, files: list[Path]
) -> Iterator[tuple[Path, np.ndarray]]:
    for file in files:
        pixels = _pixels(file)
        logits = _logits(model, v2.functional.resize(pixels, list(_SIZES[source.name]))[None])
        yield file, F.interpolate(logits, pixels.shape[1:], mode="bilinear")[0].max(0)[1].numpy()


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    scaled = v2.functional.normalize(images / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.autocast("cpu", torch.bfloat16):
        return model(scaled.contiguous(memory_format=torch.channels_last)).float().contiguous()


def _pixels(file: Path) -> Tensor:
    return v2.functional.to_image(Image.open(file).convert("RGB"))


def _ratios(size: tuple[int, int]) -> tuple[float, float]:
    return 0.8 * size[1] / size[0], 1.25 * size[1] / size[0]


if __name__ == "__main__":
    auto_cli(main)
