"""Works out from a method's flags which encoder to build, and where its first weights are."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fedssl.errors import UsageError
from fedssl.models import published, timm_models
from fedssl.models.encoders import Encoder, EncoderNorm, check_architecture
from fedssl.models.export import (
    holds_own_module,
    is_exported,
    load_encoder,
)
from fedssl.models.own_encoder import EncoderCode, ModuleSource, OwnEncoder, supplying
from fedssl.models.stored_start import encoder_from
from fedssl.options.sizes import Size, input_shape, shape_text
from fedssl.options.user_code import is_import_path
from fedssl.runtime.files import ENCODER_FILE


@dataclass(frozen=True)
class Origin:
    """What `--encoder`, `--pretrained`, `--encoder_weights` and `--encoder_blocks` say together.

    Attributes:
        name: An architecture, a hub's model, a run or file, or the name of the user's code.
        pretrained: Whether it starts from published weights, or the user's module comes trained.
        weights: A file with the weights to start from.
        blocks: The blocks of a ViT that are kept or joined.
        given_code: The user's code, if it was given as an object and not by its import path.
    """

    name: str
    pretrained: bool = False
    weights: str | None = None
    blocks: int | list[int] | None = None
    given_code: EncoderCode | None = None

    @classmethod
    def of(
        cls,
        encoder: ModuleSource | PathLike[str],
        pretrained: bool = False,
        weights: str | PathLike[str] | None = None,
        blocks: int | list[int] | None = None,
    ) -> Self:
        """Returns the origin that a method's arguments describe."""
        file = str(weights) if weights else None
        if isinstance(encoder, str | PathLike):
            return cls(published.hub_name(str(encoder)), pretrained, file, blocks)
        code = EncoderCode.of(encoder)
        return cls(code.name, pretrained, file, blocks, code)

    @property
    def code(self) -> EncoderCode | None:
        """The user's code, if that makes the encoder. A path to it is imported here."""
        if self.given_code is None and self.is_own:
            return EncoderCode.of(self.name)
        return self.given_code

    @property
    def is_own(self) -> bool:
        """Whether the user's code makes the encoder."""
        return bool(self.given_code) or (is_import_path(self.name) and not is_exported(self.name))

    def check(self) -> None:
        """Refuses options that do not go together, and code that cannot be imported."""
        block_numbers = [self.blocks] if isinstance(self.blocks, int) else self.blocks
        if block_numbers is not None and (
            min(block_numbers, default=0) < 1 or block_numbers != sorted(set(block_numbers))
        ):
            raise UsageError(
                f"--encoder_blocks must be at least 1, or a rising list such as [8, 12], not "
                f"{self.blocks}"
            )
        if self.weights and not (self.is_own or self._timm_name.startswith(timm_models.PREFIX)):
            raise UsageError(
                f"--encoder_weights fills a model of timm, which {self.name} is not: use "
                "--encoder timm/NAME, or give the file as --encoder"
            )
        if self.blocks and not self._uncut_architecture.startswith(timm_models.PREFIX):
            raise UsageError(f"--encoder_blocks is for a ViT of timm, not {self.name}: drop it")
        if self.code is None and not is_exported(self.name):
            check_architecture(self._timm_name, self.pretrained)

    @property
    def is_trained(self) -> bool:
        """Whether the encoder starts from trained weights, and not from random ones."""
        return bool(self.pretrained or self.weights or is_exported(self.name))

    @property
    def is_ours(self) -> bool:
        """Whether it names a run or file that fedssl wrote, and not published weights."""
        return is_exported(self.name) and not published.weights_file(self.name)

    @property
    def architecture(self) -> str:
        """The name of the architecture, with the blocks to keep among its arguments."""
        if not self.blocks or self.is_ours:
            return self._uncut_architecture
        return timm_models.with_arguments(
            self._uncut_architecture, **{timm_models.BLOCKS: self.blocks}
        )

    @property
    def image_size(self) -> Size | None:
        """The size of the pictures that the encoder was trained on, or None if there is none."""
        if self.is_ours:
            encoder = load_encoder(self.name)
            return encoder.image_size if encoder.takes_pictures else None
        if self.is_own:
            return None
        if (file := self._weights_file) and (size := published.read_timm_config(file).image_size):
            return size
        return timm_models.trained_size(self.architecture) if self.is_trained else None

    def encoder(
        self,
        norm: EncoderNorm,
        image_size: Size,
        channels: int,
        reading: Mapping[str, Any] | None = None,
    ) -> Encoder:
        """Returns the encoder with its first weights, for inputs as a `DataSpec` describes them."""
        reading = reading or {}
        if code := self.code:
            return self._own_encoder(code, image_size, channels, reading)
        shape = input_shape(image_size, channels, reading)
        if len(shape) != 3 and not self._holds_own_module():
            raise UsageError(
                f"--encoder {self.name} takes channels x height x width, and these are arrays of "
                f"{shape_text(shape)}: give a module of your own as --encoder, or arrays with "
                "three axes"
            )
        if self.is_ours:
            encoder = encoder_from(self.name, image_size, channels, reading)
        else:
            encoder = self._named_encoder(norm, image_size, channels)
        if "shape" in reading and not self.is_trained:  # the usual scaling is for pixels in 0..1
            encoder.set_scaling([0.0] * channels, [1.0] * channels)
        encoder.reading = reading
        return encoder

    def _holds_own_module(self) -> bool:
        """Returns whether it names a run or file whose encoder is a module of the user's."""
        return self.is_ours and isinstance(load_encoder(self.name), OwnEncoder)

    def _named_encoder(self, norm: EncoderNorm, image_size: Size, channels: int) -> Encoder:
        """Returns a built-in encoder or one of timm's, with any published weights."""
        file = self._weights_file
        config = published.read_timm_config(file) if file else published.TimmConfig()
        if not file and self.pretrained and self.name in published.IN_TIMM:  # timm fetches others
            file = published.download(self.name)
        weights = published.read_weights(file, image_size) if file else None
        (mean, std), name = config.scaling, self.architecture
        return Encoder(name, norm, image_size, mean, std, self.is_trained, channels, weights)

    def _own_encoder(
        self, code: EncoderCode, image_size: Size, channels: int, reading: Mapping[str, Any]
    ) -> Encoder:
        """Returns the user's module, with the weights of `--encoder_weights` if that is given."""
        path = Path(self.weights or "").expanduser()
        path = path / ENCODER_FILE if path.is_dir() else path
        if self.weights and holds_own_module(path):
            with supplying(code):
                return encoder_from(str(path), image_size, channels, reading)
        encoder = OwnEncoder(code, code.module(), image_size, channels, reading)
        if self.weights:
            encoder.take_weights(published.read_tensors(path), path)
        encoder.check_buffers()
        return encoder

    @property
    def _uncut_architecture(self) -> str:
        """The architecture's name before `blocks` is applied. A file may be read to find it."""
        if not is_exported(self.name):
            return self._timm_name
        file = published.weights_file(self.name)
        return published.architecture_of(file) if file else load_encoder(self.name).architecture

    @property
    def _timm_name(self) -> str:
        """timm's name for a model of the hub that it has too, or else the name as it was given."""
        return published.IN_TIMM.get(self.name, self.name)

    @property
    def _weights_file(self) -> Path | None:
        """The file of the published weights, if they are on this machine."""
        if self.weights:
            return published.weights_file(self.weights) or Path(self.weights).expanduser()
        return published.weights_file(self.name) if is_exported(self.name) else None
