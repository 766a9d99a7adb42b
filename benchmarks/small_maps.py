"""A ResNet's step with and without `SmallMapConv2d`: `python -m benchmarks.small_maps`."""

import timeit

import torch
from jsonargparse import auto_cli
from torch import nn
from torchvision.models import resnet18

from benchmarks.processes import print_table
from fedssl import LastBlocks
from fedssl.models.small_maps import speed_up_small_maps
from fedssl.runtime.products import quick_products


def seconds_a_step(network: nn.Module, images: torch.Tensor) -> float:
    with quick_products():  # as in a run
        return min(timeit.repeat(lambda: network(images).sum().backward(), number=1, repeat=5))


def main(views: int = 48, size: int = 64) -> None:
    """The forward and backward pass of a pretrained ResNet-18's last blocks.

    Args:
        views: The images in a step.
        size: Their side in pixels.
    """
    network = resnet18().eval().to(memory_format=torch.channels_last)
    LastBlocks(3).adapt(network)
    images = torch.rand(views, 3, size, size).contiguous(memory_format=torch.channels_last)
    plain = seconds_a_step(network, images)
    speed_up_small_maps(network)
    found = {"torch's": plain, "fedssl's": seconds_a_step(network, images)}
    rows = [[name, f"{s:.2f}", f"{plain / s:.1f}x"] for name, s in found.items()]
    print_table(["Convolutions", "Seconds a step", "Speed"], rows)


if __name__ == "__main__":
    auto_cli(main)
