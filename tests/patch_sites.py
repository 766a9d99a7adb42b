"""Sites whose patches' tokens are given as tensors."""

import zlib
from dataclasses import replace

import torch
from in_memory import asking, holding_of

from fedssl.data.masks import MaskSet
from fedssl.heads.census import Census
from fedssl.heads.fitting import fit
from fedssl.heads.gate.gate import Gate
from fedssl.heads.site import HeadSite


class GivenPatches:
    """Every view has the image's own tokens, and no sample is taken."""

    def __init__(self, tokens):
        self.given = tokens

    def shape(self, depths):
        return self.given.shape[1:]

    def tokens(self, index, sampling):
        return self.given[index]

    def sampled_patches(self, index, patches, max_patches):
        return torch.arange(patches)

    def source_files(self, indices):
        return torch.arange(len(indices))

    def image(self, index):
        return torch.zeros(1, 32, 32)


def patch_site(task, splits, ledgers=None, name="site"):
    """Each split has N x patches x D tokens, classes or N x S x S masks, and groups."""
    masks = None
    if task.outputs.has_masks:
        packed = {
            split: [zlib.compress(mask.int().numpy().tobytes()) for mask in own[1]]
            for split, own in splits.items()
        }
        known = {zlib.crc32(each): each for own in packed.values() for each in own}
        masks = MaskSet(range(len(task.outputs.classes)), known)
        codes = {k: torch.tensor(list(map(zlib.crc32, own))).long() for k, own in packed.items()}
        splits = {split: (own[0], codes[split], own[2]) for split, own in splits.items()}
    holding = holding_of(task, splits)
    holding = replace(holding, patches=GivenPatches(holding.features(slice(None))), masks=masks)
    gate = ledgers and Gate(holding, task.outputs, ledgers, name, name.encode(), 3)
    return HeadSite(task, holding, gate)


def fit_patches(task, parts, ledgers=None, transcript=None, census=None):
    sites = [patch_site(task, part, ledgers, str(k)) for k, part in enumerate(parts)]
    return fit(task, asking(sites, transcript), census or Census(may_fit_val=False))
