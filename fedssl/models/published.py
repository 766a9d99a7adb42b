"""Finds and reads weights that others published, on the Hugging Face hub or in a local file."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.models import dinov2_files, timm_models
from fedssl.options.sizes import Size
from fedssl.runtime.files import ENCODER_FILE, has_format_version

Tensors = dict[str, Tensor]

# The hub has these in the layout of transformers, which `dinov2_files` converts.
IN_TIMM = {
    f"facebook/dinov2-{size}": f"timm/vit_{size}_patch14_dinov2.lvd142m"
    for size in ("small", "base", "large")
}
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")

_KNOWN_BY_SHAPE = [*(f"timm/resnet{depth}" for depth in (18, 34, 50, 101)), *IN_TIMM.values()]
# A training checkpoint holds the weights under one of these.
_WRAPPERS = ("state_dict", "teacher", "model")
# The run chooses these arguments of a model, whatever its config.json says.
_CHOSEN_BY_THE_RUN = ("num_classes", "img_size", "in_chans", "dynamic_img_size")


def hub_name(typed: str) -> str:
    """Returns a model's name as `--encoder` takes it, however it was copied from the hub.

    It strips an address or `hf-hub:`, and puts `timm/` before a bare name such as resnet18.a1_in1k.
    """
    name = re.sub(r"^(https://(huggingface|hf)\.co/|hf[-_]hub:)(.+?)/?$", r"\3", typed)
    is_tagged = re.fullmatch(r"\w+\.\w*(in\d+k|lvd142m)\w*", name) and not Path(name).exists()
    return timm_models.PREFIX + name if is_tagged else name


def names_weights(name: str) -> bool:
    """Returns whether the name is that of trained weights, and not only of an architecture."""
    return name in IN_TIMM or (name.startswith(timm_models.PREFIX) and "." in name)


def download(name: str) -> Path:
    """Returns the path of a hub model's `model.safetensors`, which it downloads once."""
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
    """Returns the weights file that a path names, itself or as the folder of a downloaded model.

    It returns None if there is none, or if the file is one that fedssl wrote.
    """
    path = Path(given).expanduser()
    if path.is_dir() and not (path / ENCODER_FILE).exists():
        inside = (path / name for name in ("model.safetensors", "pytorch_model.bin"))
        path = next(filter(Path.is_file, inside), path)
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return None if has_format_version(file.metadata() or {}) else path
    return path if path.suffix in SUFFIXES[1:] else None


def read_tensors(path: Path) -> Tensors:
    """Returns the state dict in a file of safetensors or torch.save. None of it runs as code."""
    with _refusing_unreadable(path):
        is_pickle = path.suffix in SUFFIXES[1:]
        stored: Any = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path)
        stored = next((stored[key] for key in _WRAPPERS if key in stored), stored)
        return {name: tensor.clone() for name, tensor in stored.items()}


def read_weights(path: Path, image_size: Size | None = None) -> Tensors:
    """Returns the weights in a file under timm's names, whichever library's layout it has.

    `image_size` is that of the run, to which a DINOv2's position embeddings may be resized.
    """
    # DistributedDataParallel puts this prefix before every name.
    weights = {name.removeprefix("module."): t for name, t in read_tensors(path).items()}
    with _refusing_unreadable(path):
        return dinov2_files.as_timm(weights, image_size)


@contextmanager
def _refusing_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise UsageError(
            f"cannot read weights from {path} ({reason}): give a safetensors file, or a "
            "state_dict that torch.save wrote"
        ) from error


class TimmConfig(NamedTuple):
    """What timm's config.json says of the weights beside it.

    Attributes:
        architecture: The model's name, with any arguments that differ from its defaults.
        image_size: The side of the images that it was trained on.
        scaling: The mean and the standard deviation by which its inputs are normalised.
    """

    architecture: str | None = None
    image_size: int | None = None
    scaling: tuple[list[float] | None, list[float] | None] = None, None


def read_timm_config(path: Path) -> TimmConfig:
    """Returns what the config.json beside a weights file says. Without one, all fields are None."""
    timm = timm_models.import_timm()
    try:
        settings, name, arguments = timm.models._hub.load_model_config_from_path(path.parent)
        pooling = json.loads(path.with_name("config.json").read_bytes()).get("global_pool")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return TimmConfig()
    if (tagged := f"{name}.{settings.get('tag')}") in timm.list_pretrained():
        name = tagged
    timm_models.check_timm_name(timm_models.PREFIX + name)
    arguments = {key: value for key, value in arguments.items() if key not in _CHOSEN_BY_THE_RUN}
    with torch.device("meta"):
        default_model = timm.create_model(name)
    if isinstance(pooling, str) and pooling != default_model.global_pool:
        arguments.setdefault("global_pool", pooling)
    if arguments.get("global_pool") == "":  # the model would give tokens or a map, not a vector
        del arguments["global_pool"]
        if timm_models.has_class_token(default_model) and arguments.get("class_token", True):
            arguments[timm_models.BLOCKS] = arguments.get("depth", len(default_model.blocks))
    size = None if "dinov2" in name else settings.get("input_size", [None])[-1]
    scaling = settings.get("mean"), settings.get("std")
    return TimmConfig(timm_models.with_arguments(name, **arguments), size, scaling)


def architecture_of(path: Path) -> str:
    """Returns the architecture, from timm's config.json beside the file and the shapes in it."""
    if named := read_timm_config(path).architecture:
        name, configured = timm_models.parsed(named)
        if not timm_models.is_plain_vit(name):
            return named
        known = configured | _arguments_from_shapes(timm_models.shapes(name))
        shown = _arguments_from_shapes(_shapes_in(path.resolve(), path.stat().st_mtime_ns))
        missing = {key: value for key, value in shown.items() if key not in known}
        return timm_models.with_arguments(named, **missing)
    if named := dinov2_files.architecture(weights := read_weights(path)):
        return named
    unused = ("fc.", "head.", "mask_token")
    shapes = {name: t.shape for name, t in weights.items() if not name.startswith(unused)}
    for architecture in _KNOWN_BY_SHAPE:
        wanted = timm_models.shapes(architecture)
        # Scalars may be missing, as some files of torchvision do not count BatchNorm's batches.
        lacks_a_tensor = any(len(wanted[name]) > 0 for name in wanted.keys() - shapes)
        if shapes.items() <= wanted.items() and not lacks_a_tensor:
            return architecture
    raise UsageError(
        f"{path} is no encoder of a run, ResNet or DINOv2: name its architecture, with "
        f"--encoder timm/NAME --encoder_weights {path}"
    )


@functools.lru_cache(maxsize=8)
def _shapes_in(path: Path, written: int) -> dict[str, torch.Size]:
    """Returns the shape of each tensor in a file, which is cached by its time of writing.

    A run asks for its architecture many times, and the file may have gigabytes.
    """
    return {name: tensor.shape for name, tensor in read_weights(path).items()}


def _arguments_from_shapes(shapes: dict[str, torch.Size]) -> dict[str, Any]:
    """Returns the arguments of a ViT that the shapes of its tensors show.

    The config.json of models such as UNI and Virchow leaves these to the code that loads them.
    """
    shown: dict[str, Any] = {}
    if "blocks.0.ls1.gamma" in shapes:
        shown["init_values"] = 1e-5  # any value adds the layers, which the file then fills
    widening, narrowing = (shapes.get(f"blocks.0.mlp.fc{k}.weight") for k in (1, 2))
    if widening and narrowing and widening[0] == 2 * narrowing[1]:
        shown |= {"mlp_layer": timm_models.GATED_MLP, "act_layer": "silu"}
    return shown
