"""Weights that others published: by their name on the Hugging Face hub, or in a local file."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.models import timm_models
from fedssl.runtime.files import ENCODER_FILE

Tensors = dict[str, Tensor]

# The hub has these in the layout of transformers, which `_as_timm` converts.
IN_TIMM = {
    f"facebook/dinov2-{size}": f"timm/vit_{size}_patch14_dinov2.lvd142m"
    for size in ("small", "base", "large")
}
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")

_KNOWN_BY_SHAPE = [*(f"timm/resnet{depth}" for depth in (18, 34, 50, 101)), *IN_TIMM.values()]
_OF_THE_RUN = ("num_classes", "img_size", "in_chans", "dynamic_img_size")
_USUAL_SIZE = 224
_RENAMED = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def hub_name(typed: str) -> str:
    """Without the address or timm's prefix that it may have been copied with."""
    name = re.sub(r"^(https://(huggingface|hf)\.co/|hf[-_]hub:)(.+?)/?$", r"\3", typed)
    is_tagged = re.fullmatch(r"\w+\.\w*(in\d+k|lvd142m)\w*", name) and not Path(name).exists()
    return timm_models.PREFIX + name if is_tagged else name


def names_weights(name: str) -> bool:
    """Whether the name is that of trained weights, and not only of an architecture."""
    return name in IN_TIMM or (name.startswith(timm_models.PREFIX) and "." in name)


def download(name: str) -> Path:
    timm_models.import_timm()  # which brings the hub's client
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "model.safetensors"))
    # It raises errors of several libraries.
    except Exception as error:
        raise UsageError(
            f"cannot download {name} ({error}): check the connection, or give --encoder the path "
            "of its model.safetensors"
        ) from error


def weights_file(given: str) -> Path | None:
    """The file at that path, or in that copy of a hub's folder, unless fedssl wrote it."""
    path = Path(given).expanduser()
    if path.is_dir() and not (path / ENCODER_FILE).exists():
        inside = (path / name for name in ("model.safetensors", "pytorch_model.bin"))
        path = next(filter(Path.is_file, inside), path)
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return None if "format_version" in (file.metadata() or {}) else path
    return path if path.suffix in SUFFIXES[1:] else None


def read_weights(path: Path, image_size: int | None = None) -> Tensors:
    """Under timm's names. A file that would run code is refused."""
    try:
        is_pickle = path.suffix in SUFFIXES[1:]
        stored: Any = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path)
        stored = stored.get("state_dict", stored.get("model", stored))
        weights = {name.removeprefix("module."): t.clone() for name, t in stored.items()}
        return _as_timm(weights, image_size)
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise UsageError(
            f"cannot read weights from {path} ({reason}): give a safetensors file, or a "
            "state_dict that torch.save wrote"
        ) from error


class Described(NamedTuple):
    """What timm's config.json says of the weights beside it, if there is one."""

    architecture: str | None = None
    image_size: int | None = None
    scaling: tuple[list[float] | None, list[float] | None] = None, None


def described(path: Path) -> Described:
    timm = timm_models.import_timm()
    try:
        settings, name, more = timm.models._hub.load_model_config_from_path(path.parent)
        pooling = json.loads(path.with_name("config.json").read_bytes()).get("global_pool")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return Described()
    name = tagged if (tagged := f"{name}.{settings.get('tag')}") in timm.list_pretrained() else name
    timm_models.check_timm_name(timm_models.PREFIX + name)
    more = {key: value for key, value in more.items() if key not in _OF_THE_RUN}
    with torch.device("meta"):
        if isinstance(pooling, str) and pooling != timm.create_model(name).global_pool:
            more.setdefault("global_pool", pooling)
    size = None if "dinov2" in name else settings.get("input_size", [None])[-1]
    scaling = settings.get("mean"), settings.get("std")
    return Described(timm_models.with_arguments(name, **more), size, scaling)


def architecture_of(path: Path) -> str:
    """From timm's config.json beside the file, or else from the shapes in it."""
    if named := described(path).architecture:
        return named
    unused = ("fc.", "head.", "mask_token")
    found = {k: t.shape for k, t in read_weights(path).items() if not k.startswith(unused)}
    for architecture in _KNOWN_BY_SHAPE:
        wanted = timm_models.shapes(architecture)
        # Older files of torchvision do not count BatchNorm's batches.
        if found.items() <= wanted.items() and not any(wanted[k] for k in wanted.keys() - found):
            return architecture
    raise UsageError(
        f"{path} is no encoder of a run, ResNet or DINOv2: name its architecture, with "
        f"--encoder timm/NAME --encoder_weights {path}"
    )


def _as_timm(stored: Tensors, image_size: int | None) -> Tensors:
    if "embeddings.cls_token" not in stored:
        return stored
    weights = {}
    for name, tensor in stored.items():
        if ".query." in name:
            parts = (name.replace("query", part) for part in ("query", "key", "value"))
            tensor = torch.cat([stored[part] for part in parts])
            name = name.replace("attention.attention.query", "attn.qkv")
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        if ".attention." not in name:
            weights[name] = tensor
    # timm smooths the positions as it shrinks them. DINOv2 does not, but small images gain by it.
    if image_size and image_size >= _USUAL_SIZE:
        grid = [image_size // weights["patch_embed.proj.weight"].shape[-1]] * 2
        resample = timm_models.import_timm().layers.resample_abs_pos_embed
        weights["pos_embed"] = resample(weights["pos_embed"], grid, antialias=False)
    return weights
