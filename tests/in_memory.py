"""Sites whose features are given as tensors, and a server that asks them."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fedssl.heads.census import Census
from fedssl.heads.fitting import fit
from fedssl.heads.gate.gate import Gate
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.site import HeadSite
from fedssl.heads.site_images import SiteImages
from fedssl.heads.sums import add_up
from fedssl.heads.tasks import Auto

SPLITS = ("train", "val", "test", "unlabelled")


def task_for(outputs=4, **settings):
    """`outputs` is a number of classes, or a list of targets."""
    if isinstance(outputs, int):
        return Auto().bind(Outputs([f"c{k}" for k in range(outputs)]), Settings(**settings))
    return Auto().bind(Outputs(targets=outputs), Settings(**settings))


def holding_of(task, splits):
    """Each split has features, annotations and perhaps groups."""
    parts = [splits[name] for name in SPLITS if name in splits]
    features, annotations = (torch.cat([part[k] for part in parts]) for k in (0, 1))
    places, first, groups = {}, 0, -1 - torch.arange(len(features))
    for name in SPLITS:
        part = splits.get(name, [()])
        places[name], first = first + torch.arange(len(part[0])), first + len(part[0])
        if len(part) == 3:
            groups[places[name]] = part[2]

    def keys(rows):
        each = (hashlib.sha1(row.numpy().tobytes()).digest()[:7] for row in features[rows])
        return torch.tensor(list(map(int.from_bytes, each)), dtype=torch.int64)

    places["all"], names = torch.arange(first), list(map(str, range(first)))
    columns = task.outputs.names if task.outputs.targets else ["label"]
    return SiteImages(features.__getitem__, annotations, groups, places, keys, names, columns)


def site_of(task, splits, ledgers=None, name="site", min_sites=3, secret=b"s" * 32):
    holding = holding_of(task, splits)
    gate = ledgers and Gate(holding, task.outputs, ledgers, name, secret, min_sites)
    return HeadSite(task, holding, gate)


def asking(sites, transcript=None):
    def ask(query, given):
        sums = add_up(site.answer(query, given) for site in sites)
        if transcript is not None:
            transcript.append((query, given, {k: t.clone() for k, t in sums.items()}))
        return sums

    return ask


def fit_on(task, *parts, transcript=None, census=None, **options):
    """Each part is one site's splits. With `ledgers`, each site has a gate."""
    sites = [site_of(task, part, name=str(k), **options) for k, part in enumerate(parts) if part]
    return fit(task, asking(sites, transcript), census or Census(may_fit_val=False))


def dealt(splits, sites):
    """Deals whole groups out in turn."""

    def own(part, site):
        rows = (part[2] if len(part) == 3 else torch.arange(len(part[0]))) % sites == site
        return tuple(each[rows] for each in part)

    return [{name: own(part, site) for name, part in splits.items()} for site in range(sites)]


def accuracy(fitted, features, labels):
    return (
        ((fitted.head(features) + fitted.threshold_offset).argmax(1) == labels)
        .double()
        .mean()
        .item()
    )


def write_patients(root=".", patients=30, images=8, seed=0):
    """Each patient's images are alike. Returns a line of `file,patient` for each."""
    rng, lines = np.random.default_rng(seed), []
    Path(root, "images").mkdir(parents=True)
    for patient in range(patients):
        look = rng.integers(0, 230, (16, 16, 3))
        for number in range(images):
            pixels = (look + rng.integers(0, 25, look.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(file := Path(root, f"images/{patient}-{number}.png"))
            lines.append(f"{file},p{seed}-{patient}")
    return lines
