"""The base of the shipped models that read an image's patches, and give a map of it."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fedssl.errors import UsageError
from fedssl.models.classifier import Classifier, Prediction
from fedssl.models.encoders import Encoder
from fedssl.models.patches import patch_tokens


class PatchClassifier(Classifier):
    """A subclass overrides `from_tokens` and `doubt`. Calling it gives the first of those outputs.

    Args:
        tensors: The head's `weight` and `bias`, and the `depths` of its tokens.
    """

    def __init__(
        self,
        encoder: Encoder,
        tensors: Mapping[str, Tensor],
        classes: Sequence[str],
        numbers: Sequence[bool] = (),
    ) -> None:
        super().__init__(encoder, tensors, classes)
        self.register_buffer("depths", tensors["depths"].float())
        self.token_depths: tuple[float, ...] = tuple(tensors["depths"].float().tolist())

    def from_tokens(self, tokens: Tensor, images: Tensor) -> dict[str, Tensor]:
        """Returns the `outputs` for N x patches x D tokens of these images."""
        raise NotImplementedError

    def uncertainty(self, outputs: dict[str, Tensor]) -> Tensor:
        """Returns how unsure it is of each image, which is 0 at the least."""
        raise NotImplementedError

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        return self.from_tokens(patch_tokens(self.encoder, images, self.token_depths), images)

    def forward(self, images: Tensor) -> Tensor:
        return next(iter(self.outputs(images).values()))

    def predict_from_features(self, features: Tensor) -> Prediction:
        raise UsageError(f"a model of {self.kind} gives no class for an image: use fedssl predict")

    @property
    def thresholds(self) -> dict[str, float]:
        """Its threshold is folded into its head."""
        return {}
