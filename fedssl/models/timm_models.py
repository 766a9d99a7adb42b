"""Builds encoders from timm, which is an optional dependency.

An architecture is the text `timm/NAME`, which may be followed by a space and the model's arguments
as JSON, as in `timm/vit_small_patch16_224 {"first_blocks": 8}`. That one text is what a run stores
and what a site is sent.
"""

import difflib
import functools
import inspect
import json
import textwrap
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models.vit import select
from fedssl.options.sizes import Size, height_and_width, size_text

PREFIX = "timm/"
# The one argument of an architecture that is not timm's own: a number of blocks, or a list of them.
BLOCKS = "first_blocks"
# As the argument `mlp_layer`, this stands for the layer of that name in `timm.layers`.
GATED_MLP = "SwiGLUPacked"
# The families that can stretch their position embeddings to views of other sizes.
_RESIZABLE = ("timm.models.vision_transformer", "timm.models.eva")


def parsed(architecture: str) -> tuple[str, dict[str, Any]]:
    """Returns the architecture's name in timm, and the arguments that follow it."""
    name, _, more = architecture.removeprefix(PREFIX).partition(" ")
    try:
        settings = dict(json.loads(more or "{}"))
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"--encoder {architecture} is no model of timm: remove the space"
        ) from error
    # The arguments of timm's factory itself could name a file or an address.
    of_factory = inspect.signature(import_timm().create_model).parameters.keys()
    if refused := settings.keys() & of_factory:
        raise UsageError(f"--encoder {name} cannot take the argument {min(refused)}: remove it")
    return name, settings


def with_arguments(architecture: str, **more: Any) -> str:
    """Returns the architecture with these arguments added to its own."""
    name, settings = parsed(architecture)
    return f"{PREFIX}{name} {json.dumps(settings | more)}".removesuffix(" {}")


def check_timm_name(architecture: str) -> None:
    """Refuses a name that timm's registry lacks, so that no stored file can name a download."""
    timm, name = import_timm(), parsed(architecture)[0]
    is_tagged = "." in name
    if not timm.is_model(name) or (is_tagged and name not in timm.list_pretrained()):
        close = difflib.get_close_matches(name, timm.list_pretrained() + timm.list_models(), n=1)
        remedy = f"did you mean {PREFIX}{close[0]}?" if close else "timm.list_models() lists them"
        raise UsageError(f"--encoder {architecture} is no model of timm; {remedy}")


def arguments(architecture: str, image_size: Size, channels: int) -> tuple[str, dict[str, Any]]:
    """Returns the name and the arguments for `timm.create_model`, for inputs of this shape."""
    name, settings = parsed(architecture)
    if _needs_size(name):
        settings["img_size"] = image_size
    if channels != 3:  # timm widens a pretrained first layer
        settings["in_chans"] = channels
    return name, settings


def _needs_size(name: str) -> bool:
    """Returns whether the model must be told its image size, as a ViT must."""
    return bool((settings := import_timm().get_pretrained_cfg(name)) and settings.fixed_input_size)


def timm_model(
    architecture: str,
    image_size: Size,
    pretrained: bool,
    channels: int,
    weights: dict[str, Tensor] | None,
) -> Any:
    """Returns the model without its classifier. `weights` take the place of those on the hub."""
    timm, (name, settings) = import_timm(), arguments(architecture, image_size, channels)
    is_whole_patches = not any(s % patch_size(architecture) for s in height_and_width(image_size))
    if _needs_size(name) and _is_resizable(name) and is_whole_patches:
        settings["dynamic_img_size"] = True
    blocks = settings.pop(BLOCKS, None)
    if settings.get("mlp_layer") == GATED_MLP:
        settings["mlp_layer"] = timm.layers.SwiGLUPacked
    overlay = {"state_dict": weights, "custom_load": False} if weights else None
    try:
        model = timm.create_model(
            name, pretrained=pretrained, pretrained_cfg_overlay=overlay, num_classes=0, **settings
        )
        if weights:
            _check_fit(weights, model)
    # The hub's client raises errors of several libraries.
    except Exception as error:
        remedy = "check the connection, or --pretrained" if pretrained else "choose another"
        raise UsageError(
            f"--encoder {architecture} cannot be made ({textwrap.shorten(str(error), 300)}): "
            + ("check --encoder_weights" if weights else remedy)
        ) from error
    if blocks:
        last = max(blocks) if isinstance(blocks, list) else blocks
        if not has_class_token(model) or last > len(model.blocks):
            raise UsageError(
                f"--encoder_blocks {blocks} needs a ViT with a class token and that many: drop it"
            )
        model.blocks = model.blocks[:last]
    return model


def both_tokens(model: Any, images: Tensor) -> Tensor:
    """Returns a ViT's class token and the mean of its patch tokens, concatenated to N x 2D.

    It is for a ViT that is cut short, whose class token has not yet gathered all that matters.
    """
    tokens = model.forward_features(images)
    return torch.cat([tokens[:, 0], tokens[:, model.num_prefix_tokens :].mean(dim=1)], dim=1)


def joined_blocks(architecture: str) -> list[int]:
    """Returns the blocks whose features the encoder joins, if it was given a list of them."""
    blocks = parsed(architecture)[1].get(BLOCKS) if architecture.startswith(PREFIX) else None
    return blocks if isinstance(blocks, list) else []


def joined_tokens(model: Any, images: Tensor, blocks: Sequence[int]) -> Tensor:
    """Returns each block's class token and the mean of its patches, side by side, from one pass.

    Each part has unit length, so a linear head can drop or weigh any of them.
    """
    outputs = model.forward_intermediates(
        images,
        indices=[block - 1 for block in blocks],
        return_prefix_tokens=True,
        norm=True,
        output_fmt="NLC",
        intermediates_only=True,
    )
    parts = [part for patches, prefix in outputs for part in (prefix[:, 0], patches.mean(dim=1))]
    return torch.cat([F.normalize(part.float()) for part in parts], dim=1)


def _check_fit(weights: dict[str, Tensor], model: Any) -> None:
    """Raises if a tensor is missing or left over, which timm allows when it drops a classifier."""
    if missing := dict(model.named_parameters()).keys() - weights.keys():
        raise ValueError(f"the file lacks {min(missing)}")
    classifiers = model.pretrained_cfg.get("classifier") or ()
    heads = (classifiers,) if isinstance(classifiers, str) else classifiers
    may_be_left = (*(f"{head}." for head in heads), "mask_token")
    unused = weights.keys() - model.state_dict().keys() - dict(model.named_buffers()).keys()
    if unused := {name for name in unused if not name.startswith(may_be_left)}:
        raise ValueError(f"the file has {min(unused)}, which this model has no place for")


def trained_size(architecture: str) -> int:
    """Returns the side of the images that the published weights were trained on.

    timm lists DINOv2 at the size of a short last phase of training. Its authors use it at 224.
    """
    settings = import_timm().get_pretrained_cfg(parsed(architecture)[0])
    return settings.input_size[-1] if settings and "dinov2" not in architecture else 224


def shapes(architecture: str) -> dict[str, torch.Size]:
    """Returns the shape of each tensor of the model, without making any weights."""
    with torch.device("meta"):
        model = import_timm().create_model(architecture.removeprefix(PREFIX), num_classes=0)
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def has_fixed_size(architecture: str) -> bool:
    """Returns whether this is a model of timm that takes only the size that it was made for."""
    if not architecture.startswith(PREFIX):
        return False
    return _needs_size(name := parsed(architecture)[0]) and not _is_resizable(name)


def _is_resizable(name: str) -> bool:
    """Returns whether the model can stretch its position embeddings to another image size."""
    return import_timm().models.model_entrypoint(name).__module__ in _RESIZABLE


@functools.cache
def patch_size(architecture: str) -> int:
    """Returns the side of the patches into which the model first cuts an image, or else 1."""
    check_timm_name(architecture)
    timm, (name, settings) = import_timm(), parsed(architecture)
    if not _needs_size(name):
        return 1
    with torch.device("meta"):  # no weights are drawn
        settings = {key: v for key, v in settings.items() if key not in (BLOCKS, "mlp_layer")}
        layers = timm.create_model(name, **settings).modules()
    return next((m.patch_size[0] for m in layers if isinstance(m, timm.layers.PatchEmbed)), 1)


def is_plain_vit(name: str) -> bool:
    """Returns whether timm makes the model of this name from its class `VisionTransformer`."""
    return import_timm().models.model_entrypoint(name).__module__ == _RESIZABLE[0]


def has_class_token(model: nn.Module) -> bool:
    """Returns whether it is a ViT with a class token, plain or with DINOv3's rotary positions."""
    is_vit = has_tokens(model) or type(model).__name__ == "Eva"
    return is_vit and model.cls_token is not None


def has_tokens(model: nn.Module) -> bool:
    """Returns whether it is a plain ViT, whose patches do not overlap and so can be hidden."""
    stem = type(getattr(model, "patch_embed", None))
    return (type(model).__name__, stem.__name__) == ("VisionTransformer", "PatchEmbed")


def tokens(model: Any, images: Tensor, patches: Tensor) -> Tensor:
    """Returns a plain ViT's output for its class tokens and only these N x K patches."""
    embedded, prefix = model._pos_embed(model.patch_embed(images)), model.num_prefix_tokens
    seen = torch.cat([embedded[:, :prefix], select(embedded[:, prefix:], patches)], dim=1)
    return model.norm(model.blocks(model.norm_pre(seen)))


def feature_dim(model: nn.Module, architecture: str, image_size: Size, channels: int = 3) -> int:
    """Returns the number of features, by trying an image, or refuses a size that does not work."""
    try:
        with torch.no_grad():
            features = model.eval()(torch.zeros(1, channels, *height_and_width(image_size)))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"--encoder {architecture} cannot take {size_text(image_size)} pixels ({error}): "
            "change --data.image_size"
        ) from error
    finally:
        model.train()
    if features.ndim != 2:
        raise UsageError(f"--encoder {architecture} gives no vector: drop its empty global_pool")
    return features.shape[1]


def import_timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise UsageError('--encoder timm/NAME needs timm: pip install timm, or ".[timm]"') from None
    return timm
