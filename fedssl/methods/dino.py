"""DINO, which distils a slowly moving target network into the trained one."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from fedssl.data import Batch, Crops, DataSpec
from fedssl.losses.numerics import in_float32, unit
from fedssl.methods.momentum import MomentumMethod
from fedssl.models import mlp
from fedssl.options.limits import Positive, PositiveShare, Range, Share
from fedssl.options.sizes import as_size, height_and_width


class DINO(MomentumMethod):
    """Self-distillation with no labels (Caron et al., arXiv 2104.14294).

    The projector gives each crop a logit for each of `projection_dim` prototypes. The target
    network's softmax for each of two large crops, centred and sharpened, is the label for every
    other crop. All clients share one centre, because a client's own would subtract just what sets
    its images apart.

    Args:
        temperature: Divides the logits of the trained network, which is the student.
        target_temperature: Divides the logits of the target network, which is the teacher.
        centre_momentum: The share of the centre that each step keeps.
        local_crops: How many small crops join the two large ones. They have half the side.
        local_area: Small crops show less than this share of an image, and large ones more.
        bottleneck: The width of the layer that is compared with the prototypes.

    Example:
        >>> import fedssl
        >>> method = fedssl.DINO(encoder="tiny_vit", local_crops=2)
    """

    default_projection_dim = 1024
    client_local, default_target_state = (), "shared"
    centre: Tensor

    def __init__(
        self,
        temperature: Positive[float] = 0.1,
        target_temperature: Positive[float] = 0.04,
        centre_momentum: Share[float] = 0.9,
        local_crops: Annotated[int, Range(at_least=0, at_most=32)] = 4,
        local_area: PositiveShare[float] = 0.4,
        bottleneck: Annotated[int, Range(at_least=2, at_most=4096)] = 256,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.temperature, self.target_temperature = temperature, target_temperature
        self.centre_momentum, self.bottleneck = centre_momentum, bottleneck
        self.local_crops, self.local_area = local_crops, local_area

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.register_buffer("centre", torch.zeros(self.projection_dim))
        half = as_size([side // 2 for side in height_and_width(spec.image_size)])
        size, area = self.encoder.size_near(half), self.local_area
        if self.local_crops:
            self.crops = Crops(2, area=(area, 1)), Crops(self.local_crops, size, (area / 8, area))

    def make_projector(self, feature_dim: int) -> nn.Module:
        widths = feature_dim, self.hidden_dim, self.hidden_dim, self.bottleneck
        head = mlp(*widths, norm=self.head_norm, activation=nn.GELU)
        for layer in head.modules():
            # torch's own biases would drown the small differences between images.
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        return nn.Sequential(head, _Prototypes(self.projection_dim, self.bottleneck))

    def loss(self, batch: Batch) -> Tensor:
        local_features = (self.encoder(views.flatten(0, 1)) for views in batch.more_views)
        self.local_outputs = [self.projector(features) for features in local_features]
        return super().loss(batch)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        by_crop = -1, len(z1)
        student = torch.cat([z1, z2, *self.local_outputs]).unflatten(0, by_crop)
        target = (self.target_outputs - self.centre).unflatten(0, by_crop)
        target_probabilities = (target / self.target_temperature).softmax(dim=2)
        student_log_probabilities = (student / self.temperature).log_softmax(dim=2)
        cross_entropies = -torch.einsum(
            "tnk,snk->ts", target_probabilities, student_log_probabilities
        ) / len(z1)
        return (cross_entropies.sum() - cross_entropies.diagonal().sum()) / (
            cross_entropies.numel() - 2
        )

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.centre.lerp_(self.target_outputs.mean(dim=0), 1 - self.centre_momentum)
        self.local_outputs = []  # with their graph, the method could not be copied


class _Prototypes(nn.Module):
    """A layer whose outputs are the cosines of its input with each of some learned vectors."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(unit(torch.randn(count, width)))

    @in_float32
    def forward(self, projections: Tensor) -> Tensor:
        return unit(projections) @ unit(self.vectors.float()).T
