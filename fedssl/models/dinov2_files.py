"""Converts the layouts in which DINOv2's weights are published into timm's."""

import re

import torch
from torch import Tensor

from fedssl.models import timm_models
from fedssl.options.sizes import Size, height_and_width

Tensors = dict[str, Tensor]

_SIZES = {384: "small", 768: "base", 1024: "large", 1536: "giant"}
_USUAL_SIDE, _USUAL_PATCH, _USUAL_REGISTERS = 224, 14, 4
# A training checkpoint, or a model with a classifier, has the encoder under one of these.
_ENCODER_PREFIXES = ("backbone.", "dinov2.", "dinov2_with_registers.")
_FROM_TRANSFORMERS = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_FROM_META = {
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # training groups the blocks into chunks
    r"mlp\.(w12|weights_in)\.": "mlp.fc1.",
    r"mlp\.(w3|weights_out)\.": "mlp.fc2.",
}


def as_timm(stored: Tensors, image_size: Size | None) -> Tensors:
    """Returns DINOv2's tensors under timm's names, and those of any other model as they are.

    `image_size` is that of the run, to which position embeddings from `transformers` are resized.
    """
    for prefix in _ENCODER_PREFIXES:
        if {f"{prefix}mask_token", f"{prefix}embeddings.cls_token"} & stored.keys():
            stored = {k.removeprefix(prefix): t for k, t in stored.items() if k.startswith(prefix)}
    if "embeddings.cls_token" in stored:
        stored = _from_transformers(stored, image_size)
    elif not is_dinov2(stored):
        return stored
    weights = {_renamed(name, _FROM_META): tensor for name, tensor in stored.items()}
    if "register_tokens" in weights:  # timm then keeps no position for the class token
        weights["reg_token"] = weights.pop("register_tokens")
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    return weights


def is_dinov2(weights: Tensors) -> bool:
    """Returns whether the tensors have the marks of DINOv2: a mask token, and layer scales."""
    has_tokens = {"mask_token", "cls_token", "pos_embed"} <= weights.keys()
    return has_tokens and any(name.endswith(".ls1.gamma") for name in weights)


def architecture(weights: Tensors) -> str | None:
    """Returns the DINOv2 of timm that has the shapes of these tensors from `as_timm`, if any."""
    if not is_dinov2(weights) or not (size := _SIZES.get(weights["cls_token"].shape[-1])):
        return None
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    name = f"{timm_models.PREFIX}vit_{size}_patch14{'_reg4' if registers else ''}_dinov2.lvd142m"
    changes = {}
    if (patch := weights["patch_embed.proj.weight"].shape[-1]) != _USUAL_PATCH:
        changes["patch_size"] = patch
    if registers not in (0, _USUAL_REGISTERS):
        changes["reg_tokens"] = registers
    if (depth := _depth(weights)) != _depth(timm_models.shapes(name)):
        changes["depth"] = depth
    return timm_models.with_arguments(name, **changes)


def _depth(tensors: Tensors | dict[str, torch.Size]) -> int:
    """Returns the number of blocks, each of which has one first layer scale."""
    return sum(name.endswith(".ls1.gamma") for name in tensors)


def _from_transformers(stored: Tensors, image_size: Size | None) -> Tensors:
    """Returns the tensors of a model of `transformers` under the names of Meta's code.

    Query, key and value become one matrix, and the position embeddings are resized to the image.
    """
    weights = {}
    for name, tensor in stored.items():
        if ".query." in name:
            parts = (name.replace("query", part) for part in ("query", "key", "value"))
            tensor = torch.cat([stored[part] for part in parts])
            name = name.replace("attention.attention.query", "attn.qkv")
        if ".attention." not in (name := _renamed(name, _FROM_TRANSFORMERS)):
            weights[name] = tensor
    # timm smooths the positions as it shrinks them. DINOv2 does so only with registers, but small
    # images gain by it.
    sides = height_and_width(image_size or 0)
    if min(sides) >= _USUAL_SIDE and "register_tokens" not in weights:
        grid = [side // weights["patch_embed.proj.weight"].shape[-1] for side in sides]
        resample = timm_models.import_timm().layers.resample_abs_pos_embed
        weights["pos_embed"] = resample(weights["pos_embed"], grid, antialias=False)
    return weights


def _renamed(name: str, replacements: dict[str, str]) -> str:
    """Returns the name after each regular expression has been replaced in turn."""
    for old, new in replacements.items():
        name = re.sub(old, new, name)
    return name
