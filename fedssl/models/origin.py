"""Where an encoder's architecture and first weights come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedssl.errors import UsageError
from fedssl.models import published, timm_models
from fedssl.models.encoders import Encoder, EncoderNorm, check_architecture
from fedssl.models.export import encoder_from, is_exported, load_encoder


@dataclass(frozen=True)
class Origin:
    """What `--encoder`, `--pretrained`, `--encoder_weights` and `--encoder_blocks` say together."""

    name: str
    pretrained: bool = False
    weights: str | None = None
    blocks: int | None = None

    def check(self) -> None:
        if self.weights and not self._alias.startswith(timm_models.PREFIX):
            raise UsageError(
                f"--encoder_weights fills a model of timm, which {self.name} is not: use "
                "--encoder timm/NAME, or give the file as --encoder"
            )
        if self.blocks and not self._whole.startswith(timm_models.PREFIX):
            raise UsageError(f"--encoder_blocks is for a ViT of timm, not {self.name}: drop it")
        if not is_exported(self.name):
            check_architecture(self._alias, self.pretrained)

    @property
    def is_trained(self) -> bool:
        return bool(self.pretrained or self.weights or is_exported(self.name))

    @property
    def architecture(self) -> str:
        if not self.blocks or self.is_ours:
            return self._whole
        return timm_models.with_arguments(self._whole, **{timm_models.BLOCKS: self.blocks})

    @property
    def _whole(self) -> str:
        if not is_exported(self.name):
            return self._alias
        file = published.weights_file(self.name)
        return published.architecture_of(file) if file else load_encoder(self.name).architecture

    @property
    def image_size(self) -> int | None:
        """The size that it was trained at, if it was."""
        if self.is_ours:
            return load_encoder(self.name).image_size
        if (config := self._config) and config.image_size:
            return config.image_size
        return timm_models.trained_size(self.architecture) if self.is_trained else None

    def encoder(self, norm: EncoderNorm, image_size: int, channels: int) -> Encoder:
        if self.is_ours:
            return encoder_from(self.name, image_size, channels)
        file = self._file()
        scaling: dict[str, Any] = self._config.scaling if self._config else {}
        return Encoder(
            self.architecture,
            norm,
            image_size,
            **scaling,
            pretrained=self.is_trained,
            channels=channels,
            weights=published.read_weights(file, image_size) if file else None,
        )

    @property
    def _config(self) -> published.Described | None:
        file = (
            published.weights_file(self.weights or self.name)
            if self.weights or is_exported(self.name)
            else None
        )
        return published.described(file) if file else None

    @property
    def _alias(self) -> str:
        return published.IN_TIMM.get(self.name, self.name)

    @property
    def is_ours(self) -> bool:
        return is_exported(self.name) and not published.weights_file(self.name)

    def _file(self) -> Path | None:
        """None where there are no weights, or timm fetches them."""
        if self.weights:
            return published.weights_file(self.weights) or Path(self.weights).expanduser()
        if is_exported(self.name):
            return published.weights_file(self.name)
        is_converted = self.pretrained and self.name in published.IN_TIMM
        return published.download(self.name) if is_converted else None
