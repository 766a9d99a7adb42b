"""Any `nn.Module` of the user's as the encoder.

A stored file holds such an encoder's weights, but never makes fedssl import its code. Whoever
opens the file supplies the code again.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models.encoders import Encoder
from fedssl.options.declaring import stand_in
from fedssl.options.sizes import Size, shape_text
from fedssl.options.user_code import import_named, import_path_of
from fedssl.runtime.text import listed

# A module, a function or class that makes one without arguments, or the import path of either.
ModuleSource = nn.Module | Callable[[], nn.Module] | str


@dataclass(frozen=True)
class EncoderCode:
    """The user's code for an encoder.

    Attributes:
        name: What a run's config calls it: its import path, or else a placeholder.
        source: The module, or the function or class that makes it.
    """

    name: str
    source: nn.Module | Callable[[], nn.Module]

    @classmethod
    def of(cls, given: ModuleSource) -> Self:
        """Returns the code that was given as an object, or that an import path names."""
        if isinstance(given, str):
            name = given
            source = import_named("encoder", given, "a run, a weights file or module.function")
            if isinstance(source, nn.Module):  # several runs in one process must not share it
                return cls(name, _Copies(source))
        else:
            description = getattr(given, "__name__", type(given).__name__)
            name, source = import_path_of(given) or stand_in(description), given
        if not callable(source):
            raise UsageError(
                f"--encoder {name} is a {type(source).__name__}: give an nn.Module, or a function "
                "that returns one"
            )
        return cls(name, source)

    def module(self) -> nn.Module:
        """Returns the module to train. One that was given as an instance trains in place."""
        if isinstance(self.source, nn.Module):
            return self.source
        try:
            module = self.source()
        except Exception as error:
            raise UsageError(
                f"--encoder {self.name} raised {type(error).__name__} ({error}): give a function "
                "that takes no arguments and returns an nn.Module"
            ) from error
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"--encoder {self.name} returned a {type(module).__name__}: return an nn.Module"
            )
        return module

    def untrained_module(self) -> nn.Module:
        """Returns a separate module, with none of the weights that training gave an instance."""
        if not isinstance(self.source, nn.Module):
            return self.module()
        module = copy.deepcopy(self.source)
        for layer in module.modules():
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]
        return module


@dataclass(frozen=True)
class _Copies:
    """Makes a new copy of a module at each call."""

    original: nn.Module

    def __call__(self) -> nn.Module:
        return copy.deepcopy(self.original)


class OwnEncoder(Encoder):
    """Gives a user's module the attributes that the rest of fedssl reads from an encoder.

    The module gets pictures as floats in 0..1 and other arrays as they are, unless the run's own
    transform normalises: then all its inputs are normalised so. Its output is flattened to
    N x `feature_dim`.

    Args:
        code: Where the module came from.
        module: The module, which becomes the `backbone`.
        image_size: The size of the images that it will get.
        channels: Their number of bands.
        reading: How they are read, which for arrays includes their shape.
    """

    def __init__(
        self,
        code: EncoderCode,
        module: nn.Module,
        image_size: Size,
        channels: int,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        self.code = code
        mean, std = [0.0] * channels, [1.0] * channels
        super().__init__(
            code.name, image_size=image_size, mean=mean, std=std, channels=channels, backbone=module
        )
        self.reading = reading or {}
        self.feature_dim = self._count_features()

    @property
    def normalises(self) -> bool:
        return any(self.scaling["mean"]) or any(std != 1 for std in self.scaling["std"])

    def forward(self, images: Tensor, patches: Tensor | None = None) -> Tensor:
        if self.normalises:
            images = (images - self.mean) / self.std
        # Views are channels-last, on which a call of `view` in the user's code would fail.
        features = self.backbone(images.contiguous())
        if not isinstance(features, Tensor) or features.ndim < 2:
            returned = "one number" if isinstance(features, Tensor) else type(features).__name__
            raise UsageError(
                f"--encoder {self.architecture} gives {returned} for an input: wrap it in a module "
                "that returns one tensor of N x D features"
            )
        return features.flatten(1)

    def take_weights(self, weights: Mapping[str, Tensor], path: Path) -> None:
        """Loads the weights of that file into the module, or says in one line how they differ."""
        own = {name: tensor.shape for name, tensor in self.backbone.state_dict().items()}
        stored = {name: tensor.shape for name, tensor in weights.items()}
        if differing := sorted({name for name, _ in own.items() ^ stored.items()}):
            raise UsageError(
                f"--encoder {self.architecture} does not fit the weights in {path}, as they differ "
                f"in {listed(differing, 3)}: give the module that was trained"
            )
        self.backbone.load_state_dict(weights)

    def untrained(self) -> "OwnEncoder":
        inputs = self.image_size, self.channels, self.reading
        encoder = OwnEncoder(self.code, self.code.untrained_module(), *inputs)
        encoder.set_scaling(**self.scaling)
        return encoder

    @property
    def patch_size(self) -> int:
        return 1

    @property
    def has_tokens(self) -> bool:
        return False

    def _count_features(self) -> int:
        """Runs the module once in eval mode, which also gives lazy layers their shapes."""
        tensors = [*self.backbone.parameters(), *self.backbone.buffers()]
        device = tensors[0].device if tensors else None
        inputs = torch.zeros(2, *self.input_shape, device=device)
        modes = {layer: layer.training for layer in self.modules()}
        try:
            with torch.no_grad():
                return self.eval()(inputs).shape[1]
        except UsageError:
            raise
        except Exception as error:
            shape = shape_text(self.input_shape)
            cause = str(error).partition("\n")[0]
            flags = ", or --data.image_size or --data.channels" if self.takes_pictures else ""
            raise UsageError(
                f"--encoder {self.architecture} cannot take inputs of {shape} ({cause}): change "
                f"the module{flags}"
            ) from error
        finally:
            for layer, is_training in modes.items():
                layer.training = is_training


_supplied: ContextVar[EncoderCode | None] = ContextVar("supplied", default=None)


@contextmanager
def supplying(given: ModuleSource | None) -> Iterator[None]:
    """Within the block, files that hold a user's encoder open with this code.

    A command may open many files of a run, so it names the code once. None changes nothing.
    """
    token = _supplied.set(_supplied.get() if given is None else EncoderCode.of(given))
    try:
        yield
    finally:
        _supplied.reset(token)


def supplied_code() -> EncoderCode | None:
    """Returns the code of the innermost `supplying` block, if there is one."""
    return _supplied.get()
