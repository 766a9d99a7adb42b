"""The `Encoder` class, and the architectures that fedssl builds by name.

Each entry of `ARCHITECTURES` is a function that returns a network for three bands, and the number
of its features. Any other name is that of a model of timm.

A band is a channel of an image.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

import torch
import torchvision
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models import cct, published, student, timm_models, vit
from fedssl.models.freezing import still_frozen
from fedssl.models.pooling import Quarters
from fedssl.models.resampling import resampling_by_products
from fedssl.models.small_maps import speed_up_small_maps
from fedssl.models.sprint import WhitenedConv2d, sprint_cnn
from fedssl.options.limits import check_choice
from fedssl.options.sizes import (
    Size,
    as_size,
    height_and_width,
    input_shape,
    longer_side,
    size_text,
)

EncoderNorm = Literal["group", "batch"]

_LARGEST_SMALL_IMAGE = 96
_SPRINT_WIDTHS = 64, 128, 128, 256, 256


def _norm_layer(norm: EncoderNorm, groups: int) -> Callable[[int], nn.Module]:
    return partial(nn.GroupNorm, groups) if norm == "group" else nn.BatchNorm2d


def _small_cnn(widths: Sequence[int], norm: EncoderNorm, image_size: Size) -> tuple[nn.Module, int]:
    """Returns 3 x 3 convolutions of these widths, of which the first three have a stride of 2."""
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(pairwise([3, *widths])):
        stride = 2 if depth < 3 else 1
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        # Groups of 16 channels fill a CPU's vector registers, which smaller ones waste.
        normalise = _norm_layer(norm, groups=outputs // 16)(outputs)
        layers += [convolution, normalise, nn.ReLU(inplace=True)]
    # A 2 x 2 grid keeps the layout, which so few layers are too shallow to encode in channels.
    return nn.Sequential(*layers, Quarters(2), nn.Flatten()), widths[-1] * 2 * 2


def _sprint_cnn(read_layers: int, norm: EncoderNorm, image_size: Size) -> tuple[nn.Module, int]:
    """Returns `sprint_cnn` with features from its last `read_layers` layers, and their number."""

    def norm_layer(width: int) -> nn.Module:
        return _norm_layer(norm, groups=width // 16)(width)

    network = sprint_cnn(_SPRINT_WIDTHS, norm_layer, read_layers)
    return network, sum(_SPRINT_WIDTHS[-read_layers:]) * 2 * 2


def _student_cnn(norm: EncoderNorm, image_size: Size) -> tuple[nn.Module, int]:
    network = student.student_cnn(lambda width: _norm_layer(norm, groups=width // 16)(width))
    return network, student.FEATURES


def _resnet(name: str, norm: EncoderNorm, image_size: Size) -> tuple[nn.Module, int]:
    """Returns torchvision's ResNet without its classifier. Small images get CIFAR's stem."""
    network = torchvision.models.get_model(name, norm_layer=_norm_layer(norm, groups=32))
    if longer_side(image_size) <= _LARGEST_SMALL_IMAGE:
        network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    features, network.fc = network.fc.in_features, nn.Identity()
    return network, features


ARCHITECTURES: dict[str, Callable[[EncoderNorm, Size], tuple[nn.Module, int]]] = {
    "resnet18": partial(_resnet, "resnet18"),
    "resnet34": partial(_resnet, "resnet34"),
    "resnet50": partial(_resnet, "resnet50"),
    "sprint_cnn": partial(_sprint_cnn, 1),
    "sprint_two_layers": partial(_sprint_cnn, 2),
    "student_cnn": _student_cnn,
    "medium_cnn": partial(_small_cnn, (32, 64, 128, 128)),
    "small_cnn": partial(_small_cnn, (32, 64, 128)),
    "tiny_cnn": partial(_small_cnn, (16, 32, 64)),
    "cct": lambda norm, image_size: (cct.CCT(image_size), cct.WIDTH),
    "tiny_vit": lambda norm, image_size: (vit.TinyViT(image_size), vit.WIDTH),
}


def check_architecture(architecture: str, pretrained: bool = False, flag: str = "encoder") -> None:
    """Refuses a name that is neither a built-in architecture nor a model of timm."""
    if architecture.startswith(timm_models.PREFIX):
        timm_models.check_timm_name(architecture)
        return
    if architecture.count("/") == 1 and flag == "encoder":
        raise UsageError(
            f"--encoder {architecture} is no run or file, and of the hub's models only timm/NAME "
            f"and {', '.join(published.IN_TIMM)} can be read: give one of those"
        )
    own = ["module.function"] if flag == "encoder" else []
    check_choice(flag, architecture, [*ARCHITECTURES, "timm/NAME", *own])
    if pretrained:
        raise UsageError(f"--pretrained has no weights for {architecture}: use --encoder timm/NAME")


def patch_size(architecture: str, image_size: Size = 32) -> int:
    """Returns the side of the patches into which a ViT cuts an image, or 1 for other networks."""
    if architecture.startswith(timm_models.PREFIX):
        return timm_models.patch_size(architecture)
    return vit.patch_size(image_size) if architecture == "tiny_vit" else 1


def fitting_size(architecture: str, image_size: Size) -> Size:
    """Returns the nearest image size that is made of whole patches."""
    patch = patch_size(architecture, image_size)
    return as_size([_nearest_multiple(side, patch) for side in height_and_width(image_size)])


def check_size(architecture: str, image_size: Size) -> None:
    """Refuses an image size of which a ViT would ignore some pixels."""
    patch = patch_size(architecture, image_size)
    if fitting_size(architecture, image_size) != image_size:
        raise UsageError(
            f"--encoder {architecture} cuts images into patches of {patch} pixels, and would miss "
            f"part of a side of {size_text(image_size)}: use --data.image_size "
            f"{size_text(fitting_size(architecture, image_size))}, or another multiple of {patch}"
        )


def _nearest_multiple(value: int, of: int) -> int:
    return max((value + of // 2) // of, 1) * of


def _redraw_first_layer(backbone: nn.Module, channels: int) -> None:
    """Draws the first convolution anew for that many bands, with outputs as large as before."""
    first = next(layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    std = first.weight.detach().std() * (3 / channels) ** 0.5
    shape = len(first.weight), channels, *first.kernel_size
    first.weight = nn.Parameter(std * torch.randn(shape))
    first.in_channels = channels
    if isinstance(first, WhitenedConv2d):
        first.reset_whitening()


class Encoder(nn.Module):
    """Maps float images in 0..1, N x `channels` x H x W, to N x `feature_dim` features.

    It normalises the images itself, and then runs its `backbone`.

    Args:
        architecture: A key of `ARCHITECTURES`, or `timm/NAME`, perhaps with arguments after it.
        norm: The normalisation layers of a built-in CNN.
        image_size: The side of the images, or their height and width.
        mean: What is subtracted from each band. By default it is a pretrained model's own, or 0.5.
        std: What each band is then divided by. By default it is a pretrained model's own, or 0.25.
        pretrained: Whether a model of timm starts from trained weights.
        channels: The number of bands.
        weights: Those trained weights, in place of a download.
        backbone: A ready network, in place of the one that `architecture` names.

    Attributes:
        feature_dim: The number of features.
        reading: The data options that its training images were read with, such as "range". If they
            include a "shape", the inputs are arrays of floats, which are not scaled to 0..1.
        scaling: The `mean` and `std` by which it normalises each band of its inputs.
        is_cut: Whether it is a ViT that keeps only its first blocks.
        joined_blocks: The blocks of a ViT whose features it concatenates; empty for most encoders.

    Example:
        >>> Encoder("tiny_cnn")(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 256])
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        architecture: str,
        norm: EncoderNorm = "group",
        image_size: Size = 32,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        pretrained: bool = False,
        channels: int = 3,
        weights: dict[str, Tensor] | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.channels = channels
        self.reading: Mapping[str, Any] = {}
        self.architecture, self.norm, self.image_size = architecture, norm, image_size
        if backbone is None:
            check_architecture(architecture, pretrained)
        self.is_cut, self.joined_blocks = False, timm_models.joined_blocks(architecture)
        if backbone is not None:
            self.backbone = backbone
        elif architecture in ARCHITECTURES:
            self.backbone, self.feature_dim = ARCHITECTURES[architecture](norm, image_size)
            if channels != 3:
                _redraw_first_layer(self.backbone, channels)
        else:
            self.backbone = model = timm_models.timm_model(
                architecture, image_size, pretrained, channels, weights
            )
            self.feature_dim = timm_models.feature_dim(model, architecture, image_size, channels)
            self.is_cut = timm_models.BLOCKS in timm_models.parsed(architecture)[1]
            if self.is_cut:  # each block gives its class token and the mean of its patches
                self.feature_dim *= 2 * max(len(self.joined_blocks), 1)
            if pretrained:
                mean, std = mean or model.pretrained_cfg["mean"], std or model.pretrained_cfg["std"]
        mean, std = mean or (0.5, 0.5, 0.5), std or (0.25, 0.25, 0.25)
        if len(mean) != channels:
            mean, std = [fmean(mean)] * channels, [fmean(std)] * channels
        if backbone is None:
            speed_up_small_maps(self.backbone.to(memory_format=torch.channels_last))
        # These are constants, because statistics of the data would have to be pooled over clients.
        self.set_scaling(mean, std)

    def set_scaling(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Sets the mean and the standard deviation by which each input band is normalised."""
        self.scaling = {"mean": list(mean), "std": list(std)}
        for name, values in self.scaling.items():
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input, such as (3, 32, 32) for a picture or (12, 1000) for a signal."""
        return input_shape(self.image_size, self.channels, self.reading)

    @property
    def takes_pictures(self) -> bool:
        return "shape" not in self.reading

    def forward(self, images: Tensor, patches: Tensor | None = None) -> Tensor:
        """Returns the N x D features of the images, or with `patches` what `tokens` returns.

        `tokens` goes through this method, so that hooks on the module see those calls too.
        """
        images = (images.contiguous(memory_format=torch.channels_last) - self.mean) / self.std
        if self._trains_scaled_positions(images):
            with resampling_by_products():
                return self._encode(images, patches)
        return self._encode(images, patches)

    def _trains_scaled_positions(self, images: Tensor) -> bool:
        """Returns whether timm resizes a ViT's position embeddings on a GPU while they train."""
        positions = getattr(self.backbone, "pos_embed", None)
        if not isinstance(positions, Tensor) or positions.is_cpu or torch.compiler.is_compiling():
            return False
        is_scaled = images.shape[-2:] != height_and_width(self.image_size)
        return is_scaled and torch.is_grad_enabled() and positions.requires_grad

    def _encode(self, images: Tensor, patches: Tensor | None) -> Tensor:
        """Runs the backbone on normalised images."""
        if patches is None and self.joined_blocks:
            return timm_models.joined_tokens(self.backbone, images, self.joined_blocks)
        if patches is None and self.is_cut:
            return timm_models.both_tokens(self.backbone, images)
        if patches is None:
            return self.backbone(images)
        if isinstance(self.backbone, vit.TinyViT):
            return self.backbone.tokens(images, patches)
        return timm_models.tokens(self.backbone, images, patches)

    def untrained(self) -> "Encoder":
        """Returns the same architecture, with weights drawn from torch's generator."""
        layout = self.architecture, self.norm, self.image_size
        encoder = Encoder(
            *layout, self.scaling["mean"], self.scaling["std"], channels=self.channels
        )
        encoder.reading = self.reading
        return encoder

    def size_near(self, size: Size) -> Size:
        """Returns the nearest size that a view may have. Some encoders take only their own."""
        if self.architecture == "cct" or timm_models.has_fixed_size(self.architecture):
            return self.image_size
        shortest = 2 if self.architecture.startswith(("sprint_", "student_")) else 1
        sides = (_nearest_multiple(side, self.patch_size) for side in height_and_width(size))
        return as_size([max(side, shortest) for side in sides])

    @property
    def patch_size(self) -> int:
        return patch_size(self.architecture, self.image_size)

    @property
    def has_tokens(self) -> bool:
        """Whether it is a whole, plain ViT, so that `tokens` and `pool` work."""
        is_vit = isinstance(self.backbone, vit.TinyViT) or timm_models.has_tokens(self.backbone)
        return is_vit and not self.is_cut

    def tokens(self, images: Tensor, patches: Tensor) -> Tensor:
        """Returns a ViT's output tokens when it sees only some patches of each image.

        `patches` holds N x K indices, counted row by row. The result is N x T x `feature_dim`: any
        class tokens, and then those of the K patches.
        """
        return self(images, patches)

    def pool(self, tokens: Tensor) -> Tensor:
        """Pools N x T x D `tokens` to N x D features, as those of a whole image are pooled."""
        if isinstance(self.backbone, vit.TinyViT):
            return tokens.mean(dim=1)
        return self.backbone.forward_head(tokens)  # type: ignore[operator]


def sync_batch_norm(encoder: nn.Module) -> None:
    """Converts the encoder's BatchNorm layers in place, so that all ranks share their statistics.

    timm's norm layers hold their activation too, which torch's own conversion would drop.
    """
    with still_frozen(encoder):
        if getattr(encoder, "architecture", "").startswith(timm_models.PREFIX):
            timm_models.import_timm().layers.convert_sync_batchnorm(encoder)
        else:
            nn.SyncBatchNorm.convert_sync_batchnorm(encoder)
