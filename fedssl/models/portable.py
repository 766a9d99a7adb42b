"""An encoder for use without fedssl: as ONNX, or as weights for torchvision or timm."""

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
    """What must be done to an image before the model sees it."""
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
    count, reading = encoder.channels, encoder.reading
    height, width = height_and_width(encoder.image_size)
    chosen = reading.get("channels", count)
    bands = f"1 to {count}" if isinstance(chosen, int) else ", ".join(map(str, chosen))
    ends = reading.get("range")
    is_relative = not ends or 0 <= ends[0] < ends[1] <= 1
    scaling = (
        "if it has over 8 bits, map values from {:.7g} to {:.7g} onto 0 to 255, clip and round; "
        "no-data is 0"
    )
    size, twice = f"({width}, {height})", f"({2 * width}, {2 * height})"
    centre = "central square" if height == width else "centre"
    return [
        "of DICOM, apply the modality LUT"
        + (" and the VOI LUT, scale to 0 to 1 by that or the bits stored," * is_relative)
        + " and invert MONOCHROME1 within the range that its bits allow",
        *([scaling.format(*ends)] if ends else []),
        f"of a JPEG, decode a smaller copy as Pillow does: `image.draft(None, {twice})`",
        "turn it upright by its EXIF tag: `image = ImageOps.exif_transpose(image)`",
        f"take bands {bands}" if chosen not in (1, 3) else _AS_SHOWN,
        *(['convert it to grey: `image = image.convert("L")`'] * (chosen == 1)),
        f"stretch it: `image = image.resize({size}, Image.BICUBIC)`"
        if reading.get("fit") == "stretch"
        else f"scale its {centre}: `image = ImageOps.fit(image, {size}, Image.BICUBIC)`",
        f"divide by 255, and stack as N x {count} x H x W float32",
    ]


class _Predicting(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.classifier.outputs(images).values())


def write_onnx(model: Encoder | Classifier, path: Path) -> float:
    """Returns how far onnxruntime's features or logits are from torch's, over their size."""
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
    """Returns the largest error of onnxruntime's first output, over the largest of torch's."""
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(images)
    # Two batch sizes show that the size is not fixed in the graph.
    parts = [session.run(None, {"images": part.numpy()})[0] for part in images.split([1, 4])]
    error = (torch.cat(list(map(torch.from_numpy, parts))) - expected).abs().max()
    return float(error / expected.abs().max().clamp(min=1e-12))


def constructor(encoder: Encoder) -> list[str] | None:
    """Python that builds `model` from torchvision or timm; None for an architecture of ours."""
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
    weights = {name: tensor.contiguous() for name, tensor in encoder.backbone.state_dict().items()}
    code = "\n".join(constructor(encoder) or [])
    with replacing(path) as file:
        file.write(save(weights, _described(encoder, is_scaled_inside=False) | {"model": code}))


def _described(encoder: Encoder, is_scaled_inside: bool) -> dict[str, str]:
    return {
        "preprocessing": json.dumps(preprocessing(encoder, is_scaled_inside)),
        "format_version": str(FORMAT_VERSION),
    }
