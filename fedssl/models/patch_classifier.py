"""The base class of the models that read the tokens of an image's patches, and give a map of it."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fedssl.errors import UsageError
from fedssl.models.classifier import Classifier, Prediction
from fedssl.models.encoders import Encoder
from fedssl.models.patches import patch_tokens


class PatchClassifier(Classifier):
    """An encoder with a linear head on each patch's token, in place of one on the pooled features.

    A subclass overrides `from_tokens` and `uncertainty`. Calling the model returns the first of its
    `outputs`.

    Args:
        encoder: The network that gives the tokens.
        tensors: The head's `weight` and `bias`, and the `depths` of the blocks whose tokens it
            reads, as shares of the encoder's depth.
        classes: The names of the classes.
    """

    def __init__(
        self, encoder: Encoder, tensors: Mapping[str, Tensor], classes: Sequence[str]
    ) -> None:
        super().__init__(encoder, tensors, classes)
        self.register_buffer("depths", tensors["depths"].float())
        # Exporting the model needs them as plain numbers, since they choose which layers run.
        self.token_depths: tuple[float, ...] = tuple(tensors["depths"].float().tolist())

    def from_tokens(self, tokens: Tensor, images: Tensor) -> dict[str, Tensor]:
        """Returns the `outputs` of N images, from their N x patches x D tokens and pixels."""
        raise NotImplementedError

    def uncertainty(self, outputs: dict[str, Tensor]) -> Tensor:
        """Returns how unsure the model is of each image with these `outputs`, from 0 for sure."""
        raise NotImplementedError

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        return self.from_tokens(patch_tokens(self.encoder, images, self.token_depths), images)

    def forward(self, images: Tensor) -> Tensor:
        return next(iter(self.outputs(images).values()))

    def predict_from_features(self, features: Tensor) -> Prediction:
        raise UsageError(f"a model of {self.kind} gives no class for an image: use fedssl predict")

    @property
    def thresholds(self) -> dict[str, float]:
        """It is always empty, since any threshold is folded into the head."""
        return {}
