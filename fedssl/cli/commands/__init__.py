"""Every command but `train`, one in each file. Each is imported only when it is asked for."""

from importlib import import_module
from typing import Any

# What the short help says of each command.
PURPOSES = {
    "inspect": "Show what was understood of the data, before any training.",
    "audit": "Find copies of an image across clients and splits.",
    "sweep": "Run a grid, random or Bayesian sweep, here or on Slurm.",
    "report": "Write a run's report.html again.",
    "compare": "Put runs in a table and a plot, with intervals over seeds.",
    "evaluate": "Probe or fine-tune finished encoders, on any labelled set.",
    "predict": "Label images with a run's classifier.",
    "suggest": "Choose which images to label, and write a table to fill in.",
    "refit": "Fit a new classifier on a run's encoder, for more labels, classes or sites.",
    "distil": "Train a small model on the sites' images to give what a run's model gives.",
    "embed": "Write an encoder's features of a set of images.",
    "export": "Write the encoder and classifier as ONNX, and for torchvision or timm.",
    "deploy": "Run a deployment on this machine, or write the kits for real ones.",
    "server": "In a kit's server folder: start, run, status, register [NAME.pub]... or renew.",
    "site": "In a site's folder of a kit: make its key, start, or review what the run asks.",
    "check": "Try this machine, and say which flags to use on it.",
}


def command(name: str) -> Any:
    """Imports and returns the `Command` class of that name."""
    return getattr(import_module(f"{__name__}.{name}"), name.title())
