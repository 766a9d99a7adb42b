"""Exports a model for use without fedssl: as ONNX, or as weights for torchvision or timm."""

import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from fedssl.errors import UsageError
from fedssl.models import timm_models
from fedssl.models.classifier import Classifier
from fedssl.models.encoders import Encoder
from fedssl.models.sealed import FORMAT_VERSION
from fedssl.options.sizes import height_and_width, shape_text
from fedssl.runtime.files import replacing

_TOLERANCE = 1e-3
_AS_SHOWN = (
    "convert it to sRGB by its colour profile, if it has one, and lay it on white: `image = "
    'Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))'
    '.convert("RGB")`'
)


def preprocessing(encoder: Encoder, is_scaled_inside: bool) -> dict[str, Any]:
    """Returns the contents of `preprocessing.json`: how to prepare an input for an exported model.

    Args:
        encoder: The encoder that was exported.
        is_scaled_inside: Whether the exported model subtracts the mean and divides by the standard
            deviation itself, as the ONNX files do.
    """
    count = encoder.channels
    if encoder.takes_pictures:
        size: dict[str, Any] = {"image_size": encoder.image_size}
        steps = _steps_for_pictures(encoder)
    else:
        size = {"shape": encoder.input_shape}
        steps = [f"stack the arrays, unscaled, as N x {shape_text(encoder.input_shape)} float32"]
    if is_scaled_inside:
        return {**size, "mean": [0] * count, "std": [1] * count, "steps": steps}
    return {**size, **encoder.scaling, "steps": [*steps, "subtract mean, divide by std"]}


def _steps_for_pictures(encoder: Encoder) -> list[str]:
    """Returns, in words and Pillow's calls, each step from an image file to the model's input."""
    reading = encoder.reading
    height, width = height_and_width(encoder.image_size)
    value_range, bands = reading.get("range"), reading.get("channels", encoder.channels)

    # A range within 0 to 1 is a share of each file's own scale, which a DICOM window then sets.
    uses_window = not value_range or 0 <= value_range[0] < value_range[1] <= 1
    window = " and the VOI LUT, scale to 0 to 1 by that or the bits stored," if uses_window else ""
    steps = [
        f"of DICOM, apply the modality LUT{window} and invert MONOCHROME1 within the range that "
        "its bits allow"
    ]
    if value_range:
        steps.append(
            f"if it has over 8 bits, map values from {value_range[0]:.7g} to {value_range[1]:.7g} "
            "onto 0 to 255, clip and round; no-data is 0"
        )
    twice = f"({2 * width}, {2 * height})"
    steps.append(f"of a JPEG, decode a smaller copy as Pillow does: `image.draft(None, {twice})`")
    steps.append("turn it upright by its EXIF tag: `image = ImageOps.exif_transpose(image)`")

    if bands in (1, 3):
        steps.append(_AS_SHOWN)
    elif isinstance(bands, int):
        steps.append(f"take bands 1 to {encoder.channels}")
    else:
        steps.append(f"take bands {', '.join(map(str, bands))}")
    if bands == 1:
        steps.append('convert it to grey: `image = image.convert("L")`')

    size = f"({width}, {height})"
    if reading.get("fit") == "stretch":
        steps.append(f"stretch it: `image = image.resize({size}, Image.BICUBIC)`")
    else:
        centre = "central square" if height == width else "centre"
        steps.append(f"scale its {centre}: `image = ImageOps.fit(image, {size}, Image.BICUBIC)`")
    return [*steps, f"divide by 255, and stack as N x {encoder.channels} x H x W float32"]


class _Predicting(nn.Module):
    """Gives all outputs of a classifier as a tuple, which is the form that ONNX needs."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.classifier.outputs(images).values())


def write_onnx(model: Encoder | Classifier, path: Path) -> float:
    """Writes the model as ONNX, once onnxruntime has given the same outputs as torch.

    Returns the largest difference between those outputs, over the largest output.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 - torch's exporter needs it
    except ImportError:
        raise UsageError('fedssl export needs its extra: pip install ".[onnx]"') from None
    encoder = model.encoder if isinstance(model, Classifier) else model
    images = torch.rand(5, *encoder.input_shape, generator=torch.Generator().manual_seed(0))
    outputs, metadata = ["features"], {}
    if isinstance(model, Classifier):
        with torch.no_grad():
            outputs, metadata = list(model.outputs(images[:1])), model.metadata
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Predicting(model).eval() if isinstance(model, Classifier) else model,
            (images[:2],),
            input_names=["images"],
            output_names=outputs,
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(_described(encoder, is_scaled_inside=True) | metadata)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    onnxruntime.disable_telemetry_events()
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        # A protobuf holds 2 GB at most, so torch puts a larger model's weights in a second file.
        program.save(draft := Path(folder) / path.name)
        error = _distance_from_torch(draft, model, images)
        if not error <= _TOLERANCE:
            raise UsageError(
                f"{encoder.architecture} as ONNX is {error:.1e} away from torch's {outputs[0]}, so "
                "it was not written: use fedssl.load_encoder"
            )
        path.unlink(missing_ok=True)  # it must never lie beside another model's weights
        weights_file(path).unlink(missing_ok=True)
        if weights_file(draft).exists():
            weights_file(draft).replace(weights_file(path))
        draft.replace(path)
    return error


def weights_file(onnx: Path) -> Path:
    """Returns where the weights of that ONNX file lie, if they are too large to be in it."""
    return onnx.with_name(f"{onnx.name}.data")


def _distance_from_torch(onnx: Path, model: nn.Module, images: torch.Tensor) -> float:
    """Returns how far onnxruntime's first output is from torch's, relative to its largest value."""
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(images)
    # Two batch sizes show that the size is not fixed in the graph.
    parts = [session.run(None, {"images": part.numpy()})[0] for part in images.split([1, 4])]
    error = (torch.cat(list(map(torch.from_numpy, parts))) - expected).abs().max()
    return float(error / expected.abs().max().clamp(min=1e-12))


def constructor(encoder: Encoder) -> list[str] | None:
    """Returns lines of Python that build the backbone as `model`, from torchvision or timm.

    It returns None for an architecture that neither library has.
    """
    name = encoder.architecture
    if name.startswith(timm_models.PREFIX):
        name, settings = timm_models.arguments(name, encoder.image_size, encoder.channels)
        blocks = settings.pop(timm_models.BLOCKS, None)
        more = "".join(f", {key}={value!r}" for key, value in settings.items())
        more = more.replace(repr(timm_models.GATED_MLP), f"timm.layers.{timm_models.GATED_MLP}")
        code = ["import timm", f"model = timm.create_model({name!r}, num_classes=0{more})"]
        if isinstance(blocks, list):
            return [
                *code,
                f"model.blocks = model.blocks[:{max(blocks)}]",
                f"# Its features join those after blocks {blocks}, counted from 1: of each, the",
                "# class token and the patches' mean, after model.norm and at unit length.",
            ]
        cut = [
            f"model.blocks = model.blocks[:{blocks}]",
            "# Its features are the class token of forward_features, and then the patches' mean.",
        ]
        return code + cut if blocks else code
    if not name.startswith("resnet"):
        return None
    norm = "norm_layer=lambda width: nn.GroupNorm(32, width)" if encoder.norm == "group" else ""
    code = ["import torchvision", "from torch import nn"]
    code.append(f"model = torchvision.models.{name}({norm})")
    if isinstance(encoder.backbone.maxpool, nn.Identity):
        code.append(f"model.conv1 = nn.Conv2d({encoder.channels}, 64, 3, padding=1, bias=False)")
        code.append("model.maxpool = nn.Identity()")
    elif encoder.channels != 3:
        code.append(f"model.conv1 = nn.Conv2d({encoder.channels}, 64, 7, 2, padding=3, bias=False)")
    return [*code, "model.fc = nn.Identity()"]


def write_backbone(encoder: Encoder, path: Path) -> None:
    """Writes the backbone's weights under their own names, for the model of `constructor`."""
    weights = {name: tensor.contiguous() for name, tensor in encoder.backbone.state_dict().items()}
    code = "\n".join(constructor(encoder) or [])
    with replacing(path) as file:
        file.write(save(weights, _described(encoder, is_scaled_inside=False) | {"model": code}))


def _described(encoder: Encoder, is_scaled_inside: bool) -> dict[str, str]:
    """Returns the metadata that every exported file has."""
    return {
        "preprocessing": json.dumps(preprocessing(encoder, is_scaled_inside)),
        "format_version": str(FORMAT_VERSION),
    }
