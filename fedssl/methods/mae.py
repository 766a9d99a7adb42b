"""The masked autoencoder, which learns by reconstructing hidden patches."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.data import Batch, Crops, DataSpec
from fedssl.errors import UsageError
from fedssl.methods.base import Method
from fedssl.models import vit
from fedssl.options.limits import Range
from fedssl.options.sizes import Size, height_and_width


class MAE(Method):
    """The masked autoencoder (He et al., arXiv 2111.06377).

    The encoder, which must be a plain ViT, sees a random few patches of one view. A small decoder
    predicts the pixels of the others, and the loss is their mean squared error.

    Args:
        mask_ratio: The share of the patches that are hidden.
        normalise: Whether each hidden patch is first brought to a mean of 0 and a variance of 1.
        decoder_heads: The number of the decoder's attention heads. Each adds 32 to its width.
        decoder_depth: The number of the decoder's blocks.

    Example:
        >>> import fedssl
        >>> method = fedssl.MAE(encoder="tiny_vit", mask_ratio=0.6)
    """

    crops = (Crops(count=1),)
    has_objective = False
    takes_any_size = False

    def __init__(
        self,
        mask_ratio: Annotated[float, Range(above=0, below=1)] = 0.75,
        normalise: bool = True,
        decoder_heads: Annotated[int, Range(at_least=1, at_most=64)] = 2,
        decoder_depth: Annotated[int, Range(at_least=1, at_most=32)] = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.mask_ratio, self.normalise = mask_ratio, normalise
        self.decoder_size = decoder_heads * vit.HEAD_WIDTH, decoder_depth

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        encoder = self.encoder
        if not encoder.has_tokens:
            raise UsageError(
                f"--method {type(self).__name__} hides patches from a plain ViT, which "
                f"{encoder.architecture} is not: use --encoder tiny_vit or timm/vit_..."
            )
        rows, columns = (side // encoder.patch_size for side in height_and_width(spec.image_size))
        if min(rows, columns) < 2:
            raise UsageError(
                f"--method {type(self).__name__} needs several patches: set --data.image_size to "
                f"{2 * encoder.patch_size} or more"
            )
        self.patches = rows * columns
        self.seen = min(max(int(self.patches * (1 - self.mask_ratio)), 1), self.patches - 1)
        values = len(encoder.mean) * encoder.patch_size**2
        self.decoder = _Decoder(encoder.feature_dim, (rows, columns), values, *self.decoder_size)

    def make_projector(self, feature_dim: int) -> nn.Module:
        return nn.Identity()

    def loss(self, batch: Batch) -> Tensor:
        images, patch = batch.views[0], self.encoder.patch_size
        order = torch.rand(len(images), self.patches, device=images.device).argsort(dim=1)
        seen, hidden = order[:, : self.seen], order[:, self.seen :]
        tokens = self.encoder.tokens(images, seen)
        target_pixels = vit.select(F.unfold(images, patch, stride=patch).mT, hidden)
        if self.normalise:
            variance, mean = torch.var_mean(target_pixels, dim=2, keepdim=True)
            target_pixels = (target_pixels - mean) / (variance + 1e-6).sqrt()
        error = F.mse_loss(self.decoder(tokens, order, self.seen).float(), target_pixels)
        self.track("train/objective", error)
        return error + self.extra_terms(self.encoder.pool(tokens), batch)


class _Decoder(nn.Module):
    """A small transformer that predicts the pixels of the hidden patches from the visible ones.

    Args:
        feature_dim: The width of the encoder's tokens.
        grid: The rows and columns of an image's patches.
        values: The number of pixel values in a patch, over all channels.
        width: The width of the decoder's own tokens.
        depth: The number of its blocks.
    """

    def __init__(self, feature_dim: int, grid: Size, values: int, width: int, depth: int) -> None:
        super().__init__()
        self.grid, self.width = grid, width
        self.narrow = nn.Linear(feature_dim, width)
        self.blank = nn.Parameter(0.02 * torch.randn(width))
        self.blocks = vit.transformer(width, depth)
        self.paint = nn.Linear(width, values)

    def forward(self, tokens: Tensor, order: Tensor, seen: int) -> Tensor:
        """Returns the pixels of the hidden patches, as N x hidden x pixels of a patch.

        Args:
            tokens: The encoder's N x T x D tokens: any class tokens, and then the visible patches.
            order: The N x patches indices of each image's patches, with the visible ones first.
            seen: How many patches are visible.
        """
        hidden = order.shape[1] - seen
        tokens = torch.cat([self.narrow(tokens), self.blank.expand(len(tokens), hidden, -1)], dim=1)
        position_embeddings = vit.positions(self.grid, self.width, tokens.device)[order]
        class_tokens = tokens.shape[1] - order.shape[1]
        return self.paint(
            self.blocks(tokens + F.pad(position_embeddings, (0, 0, class_tokens, 0)))[:, -hidden:]
        )
