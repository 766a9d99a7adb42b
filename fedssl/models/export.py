"""Saves and loads an encoder as one safetensors file, whose metadata says how to rebuild it."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models import published, timm_models
from fedssl.models.adapters.lora import merged
from fedssl.models.check_values import check_values, gives_values
from fedssl.models.encoders import ARCHITECTURES, Encoder, EncoderNorm
from fedssl.models.own_encoder import ModuleSource, OwnEncoder, supplied_code, supplying
from fedssl.models.sealed import FORMAT_VERSION, load_sealed, save_sealed
from fedssl.options.sizes import Size, as_size, input_shape
from fedssl.options.user_code import is_import_path
from fedssl.runtime.files import ENCODER_FILE, check_format, read_safetensors_header
from fedssl.storage.migrations.model_files import CLASSIFIER_VERSION

# The architecture that a file names if it holds a module of the user's.
_CUSTOM = "custom"
# The attribute in which a module that is no `Encoder` keeps the description of its inputs.
_INPUTS = "_fedssl_inputs"


def save_encoder(encoder: nn.Module, path: str | PathLike[str]) -> None:
    """Writes the weights, with the architecture and the input scaling as metadata."""
    save_sealed(stored_weights(encoder), Path(path), file_metadata(encoder))


def stored_weights(encoder: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors as a file holds them. Those of a user's module keep its own names."""
    return merged((encoder.backbone if isinstance(encoder, OwnEncoder) else encoder).state_dict())


def file_metadata(encoder: nn.Module) -> dict[str, str]:
    """Returns the metadata of an encoder's file.

    That is what `describe` gives. A user's module also gets its seed and a few of its features for
    fixed inputs, which show on loading whether the code rebuilds the same network.
    """
    metadata = describe(encoder)
    if metadata["architecture"] != _CUSTOM or "image_size" not in metadata:
        return metadata
    values = check_values(encoder, input_shape(*_stored_inputs(metadata)))
    seed = encoder.seed if isinstance(encoder, OwnEncoder) else 0
    return metadata | {"check_values": json.dumps(values), "seed": str(seed)}


def describe(encoder: nn.Module) -> dict[str, str]:
    """Returns the metadata that `restore_encoder` needs beside the weights."""
    if isinstance(encoder, OwnEncoder):
        inputs = _describe_inputs(encoder.image_size, encoder.channels, encoder.reading)
        if encoder.normalises:
            inputs |= {name: json.dumps(values) for name, values in encoder.scaling.items()}
        return {"architecture": _CUSTOM, "code": encoder.code.name, **inputs}
    if type(encoder) is not Encoder:
        return {"architecture": _CUSTOM, **vars(encoder).get(_INPUTS, {})}
    plain = {name: str(getattr(encoder, name)) for name in ("architecture", "norm")}
    nested = {"image_size": encoder.image_size, **encoder.scaling, "reading": encoder.reading}
    return plain | {name: json.dumps(value) for name, value in nested.items() if value}


def note_inputs(
    module: nn.Module, image_size: Size, channels: int, reading: Mapping[str, Any]
) -> None:
    """Records on a module that is no `Encoder` the inputs that it takes, for its metadata.

    `reading` holds the data options that those inputs are read with.
    """
    vars(module)[_INPUTS] = _describe_inputs(image_size, channels, reading)


def _describe_inputs(image_size: Size, channels: int, reading: Mapping[str, Any]) -> dict[str, str]:
    inputs = {"image_size": image_size, "channels": channels, "reading": dict(reading)}
    return {name: json.dumps(value) for name, value in inputs.items()}


def is_described(path: Path) -> bool:
    """Returns whether the file exists, and holds an encoder that needs no code of the user's."""
    return path.exists() and read_metadata(path, ENCODER_FILE).get("architecture") != _CUSTOM


def is_exported(encoder: str) -> bool:
    """Returns whether this value of `--encoder` names a file or a run folder."""
    if encoder in ARCHITECTURES | published.IN_TIMM or encoder.startswith(timm_models.PREFIX):
        return False
    return encoder.endswith(published.SUFFIXES) or Path(encoder).expanduser().exists()


def load_encoder(path: str | PathLike[str], encoder: ModuleSource | None = None) -> Encoder:
    """Returns the encoder in a run folder or an encoder's file, on the CPU and in eval mode.

    It maps float images in 0..1, N x C x H x W, to N x D features. If the run was on other arrays,
    such as signals, it takes those as they were given.

    Args:
        path: The run folder or the file.
        encoder: For a run with an encoder of your own, the function that makes the module, or a
            module to copy. The trained module is then the result's `backbone`.

    Example:
        >>> import fedssl
        >>> save_encoder(Encoder("tiny_cnn"), "encoder.safetensors")  # as every run does
        >>> fedssl.load_encoder("encoder.safetensors")(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 256])
    """
    path = Path(path).expanduser()
    path = path / ENCODER_FILE if path.is_dir() else path
    metadata = read_metadata(path, ENCODER_FILE)
    if "architecture" not in metadata or "classes" in metadata:
        raise UsageError(f"{path} is no encoder of a run: give a run's {ENCODER_FILE}")
    with supplying(encoder):
        return restore_encoder(path, metadata, load_sealed(path))


def read_metadata(path: Path, wanted: str) -> dict[str, str]:
    """Returns the metadata of a model's file, or refuses one that is unreadable or too new.

    `wanted` is the name of the file that the error message asks for.
    """
    failure = f"cannot read {{path}} ({{error}}): give a run's {wanted}"
    metadata = read_safetensors_header(path, CLASSIFIER_VERSION, failure).metadata
    if "classes" not in metadata:
        check_format(path, metadata, FORMAT_VERSION)
    return metadata


def restore_encoder(path: Path, metadata: dict[str, str], weights: dict[str, Tensor]) -> Encoder:
    """Returns the encoder that `describe` and `stored_weights` wrote to that file, in eval mode."""
    with torch.random.fork_rng(devices=[]):
        if metadata["architecture"] == _CUSTOM:
            encoder = _restore_own_encoder(path, metadata, weights)
        else:
            norm, size = cast(EncoderNorm, metadata["norm"]), _stored_size(metadata)
            mean, std = json.loads(metadata["mean"]), json.loads(metadata["std"])
            encoder = Encoder(metadata["architecture"], norm, size, mean, std, channels=len(mean))
            encoder.load_state_dict(weights)
    encoder.reading = json.loads(metadata.get("reading", "{}"))
    return encoder.eval()


def _restore_own_encoder(
    path: Path, metadata: dict[str, str], weights: dict[str, Tensor]
) -> Encoder:
    """Returns the user's module with these weights, made by the code that `supplying` was given."""
    if "image_size" not in metadata:
        raise UsageError(
            f"{path} holds only the weights of a module: build that module, and give its "
            "load_state_dict the result of safetensors.torch.load_file"
        )
    if (code := supplied_code()) is None:
        name = metadata.get("code", "")
        name = name if is_import_path(name) else "my_module.make"
        raise UsageError(
            f"{path} holds an encoder of your own, and a file never imports code: give "
            f"--encoder {name} (in Python, encoder=), or to train from it, --encoder {name} "
            "--encoder_weights RUN"
        )
    seed = int(metadata["seed"])
    encoder = OwnEncoder(code, code.module_from_seed(seed).cpu(), *_stored_inputs(metadata))
    encoder.seed = seed
    encoder.take_weights(weights, path)
    if "mean" in metadata:
        encoder.set_scaling(json.loads(metadata["mean"]), json.loads(metadata["std"]))
    if not gives_values(encoder, encoder.input_shape, json.loads(metadata["check_values"])):
        raise UsageError(
            f"--encoder {code.name} gives other features than the module that wrote {path}: give "
            "the code as it was trained, and save any random tensors in it as buffers"
        )
    return encoder


def holds_own_module(path: Path) -> bool:
    """Returns whether `load_encoder` opens this file with the user's code."""
    is_ours = path.suffix == ".safetensors" and not published.weights_file(str(path))
    return is_ours and "check_values" in read_metadata(path, ENCODER_FILE)


def _stored_inputs(metadata: Mapping[str, str]) -> tuple[Size, int, dict[str, Any]]:
    """Returns the image size, channels and data options that `_describe_inputs` wrote."""
    return _stored_size(metadata), int(metadata["channels"]), json.loads(metadata["reading"])


def _stored_size(metadata: Mapping[str, str]) -> Size:
    size = json.loads(metadata["image_size"])
    return size if isinstance(size, int) else as_size(size)
