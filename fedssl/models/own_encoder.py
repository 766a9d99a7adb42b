"""Any `nn.Module` of the user's as the encoder.

A stored file holds such an encoder's weights, but never makes fedssl import its code. Whoever
opens the file supplies the code again.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models.check_values import device_of, in_eval_mode
from fedssl.models.encoders import Encoder
from fedssl.models.freezing import frozen_ids
from fedssl.options.declaring import stand_in
from fedssl.options.sizes import Size, shape_text
from fedssl.options.user_code import import_named, import_path_of
from fedssl.runtime.seeding import seed_globals_with, seeded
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
            if frozen_ids(self.source):
                raise UsageError(
                    f"--encoder {self.name} is still frozen or adapted by an earlier run: give a "
                    "new module, or a function that makes one"
                )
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

    def module_from_seed(self, seed: int) -> nn.Module:
        """Returns a new module, made under the random seed that an `OwnEncoder.seed` recorded."""
        with seeded(0, "own encoder"):  # which restores the generators afterwards
            seed_globals_with(seed)
            return self.untrained_module()

    def untrained_module(self) -> nn.Module:
        """Returns a separate module, with none of the weights that training gave an instance."""
        if not isinstance(self.source, nn.Module):
            return self.module()
        module = copy.deepcopy(self.module())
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
        reading: The data options that they are read with, which for arrays include their shape.

    Attributes:
        seed: The seed of the global generators when the module was made. With it, the same code
            draws again any random tensors that the state dict lacks.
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
        self.seed = torch.initial_seed() % 2**32
        self.feature_dim = self.count_features(self.input_shape)

    @property
    def normalises(self) -> bool:
        return any(self.scaling["mean"]) or any(std != 1 for std in self.scaling["std"])

    def forward(self, images: Tensor, patches: Tensor | None = None) -> Tensor:
        if self.normalises:
            images = (images - self.mean) / self.std
        # The user's code may change its input in place, or call `view`, which needs this layout.
        features = self.backbone(images.clone(memory_format=torch.contiguous_format))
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

    def count_features(self, shape: Sequence[int], remedy: str | None = None) -> int:
        """Returns the number of features for an input of this shape, or refuses that shape.

        It runs the module once in eval mode, which also gives lazy layers their shapes.

        Args:
            shape: The shape of one input.
            remedy: What the refusal offers beside changing the module.
        """
        try:
            with in_eval_mode(self):
                return self(torch.zeros(2, *shape, device=device_of(self.backbone))).shape[1]
        except UsageError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            if remedy is None and self.takes_pictures:
                remedy = "--data.image_size or --data.channels"
            alternative = f", or {remedy}" if remedy else ""
            raise UsageError(
                f"--encoder {self.architecture} cannot take inputs of {shape_text(shape)} "
                f"({cause}): change the module{alternative}"
            ) from error

    def check_buffers(self) -> None:
        """Refuses a saved buffer with infinite values, whose change in a round is no number."""
        for name, tensor in self.backbone.state_dict().items():
            if not tensor.isfinite().all():
                raise UsageError(
                    f"{name} of --encoder {self.architecture} is not finite, so clients cannot "
                    "average it: if it is a constant such as a mask, register it with "
                    "persistent=False"
                )


_supplied: ContextVar[EncoderCode | None] = ContextVar("supplied", default=None)


@contextmanager
def supplying(given: ModuleSource | EncoderCode | None) -> Iterator[None]:
    """Within the block, files that hold a user's encoder open with this code.

    A command may open many files of a run, so it names the code once. None changes nothing.
    """
    if given is None:
        given = _supplied.get()
    elif not isinstance(given, EncoderCode):
        given = EncoderCode.of(given)
    token = _supplied.set(given)
    try:
        yield
    finally:
        _supplied.reset(token)


def supplied_code() -> EncoderCode | None:
    """Returns the code of the innermost `supplying` block, if there is one."""
    return _supplied.get()
