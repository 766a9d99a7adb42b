"""Supervised training on the visible labels, as a control for the self-supervised methods."""

from torch import Tensor, nn

from fedssl.data import Batch, DataSpec, Pixels
from fedssl.errors import UsageError
from fedssl.evaluation import embed
from fedssl.methods.base import Method


class Supervised(Method):
    """Trains the encoder and a linear label head by cross-entropy, on the labelled images alone.

    The data must let training see labels, through its `label_fraction`.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=200, label_fraction=0.5)
        >>> method = fedssl.Supervised(encoder="tiny_cnn")
        >>> federation = fedssl.Federation(method, data, partition=fedssl.IID(clients=4))
    """

    has_objective = False
    labelled_only = True

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        if self.label_head is None:
            raise UsageError(
                f"--method {type(self).__name__} needs labels: set --data.label_fraction and "
                "--method.label_weight above 0"
            )

    def make_projector(self, feature_dim: int) -> nn.Module:
        return nn.Identity()

    def probabilities(self, pixels: Pixels) -> Tensor:
        """Returns the N x classes probabilities for uint8 images, which are not augmented."""
        assert self.label_head is not None
        return embed(nn.Sequential(self.encoder, self.label_head), pixels).softmax(dim=1)

    def loss(self, batch: Batch) -> Tensor:
        """Returns only the terms that every method adds, chiefly the label head's cross-entropy."""
        return self.extra_terms(self.encoder(batch.views.flatten(0, 1)), batch)

    def many_view_objective(self, views: Tensor) -> Tensor:
        """Is never called. Defining it declares that `loss` takes any number of views."""
        return views.new_zeros(())
