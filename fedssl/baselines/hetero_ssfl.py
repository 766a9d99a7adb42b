"""Hetero-SSFL (arXiv 2205.12493). This is an approximation, as only its abstract was at hand."""

import copy
from dataclasses import replace
from typing import Annotated, Any

import torch
from torch import Tensor

from fedssl.baselines.alone import Alone
from fedssl.data import Batch
from fedssl.data.pixels import as_inputs
from fedssl.errors import UsageError
from fedssl.evaluation import embed
from fedssl.federation import Client, Message, Round, Site, Update, Uploads, Weights
from fedssl.losses.numerics import in_float32, refilled, unit
from fedssl.methods import BYOL, Method
from fedssl.models.encoders import check_architecture
from fedssl.options.limits import NonNegative, Range
from fedssl.options.marks import NEEDS_AN_ALGORITHM


class KernelAlignedBYOL(BYOL):
    """The method of `HeteroSSFL`: BYOL that also matches a given kernel on public images.

    A kernel is the matrix of dot products between images' features. The loss gains mu x (1 - CKA),
    where CKA is the centred kernel alignment between this encoder's kernel and the given one.

    Args:
        mu: The weight of the term 1 - CKA.
    """

    # HeteroSSFL sets it on each visit: P public images, and the P x P kernel to match.
    public: tuple[Tensor, Tensor] | None = None

    def __init__(
        self, mu: Annotated[NonNegative[float], NEEDS_AN_ALGORITHM] = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.mu = mu

    def loss(self, batch: Batch) -> Tensor:
        loss = super().loss(batch)
        if self.public is None or not self.mu:
            return loss
        images, kernel = self.public
        rows = torch.randperm(len(images), device=images.device)[: len(batch)]
        alignment = cka(self.encoder(as_inputs(images[rows])), kernel[rows][:, rows])
        return loss + self.mu * (1 - alignment)


class HeteroSSFL(Alone):
    """Self-supervised federated learning among different architectures (arXiv 2205.12493).

    No weights travel, so each client can have an encoder of its own kind. Clients send their
    features of some public images. The server sends back the mean of the kernels of those features,
    which each client learns to match.

    Args:
        encoders: Clients take --encoder and these in turn. By default tiny_cnn beside small_cnn,
            and otherwise resnet34.
        images: How many of the public images are used.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import HeteroSSFL, KernelAlignedBYOL
        >>> data = fedssl.ImageData("demo", limit=100, public_fraction=0.2)
        >>> method = KernelAlignedBYOL(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, algorithm=HeteroSSFL(["small_cnn"])
        ... )
    """

    needs_method = KernelAlignedBYOL
    needs_public_images = True

    def __init__(
        self,
        encoders: list[str] | None = None,
        images: Annotated[int, Range(at_least=2, at_most=20_000)] = 512,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for architecture in encoders or ():
            check_architecture(architecture, flag="algorithm.encoders")
        self.encoders, self.images = encoders, images

    def client_methods(self, method: Method) -> list[Method]:
        """Returns the method, and a copy of it for each of the other architectures."""
        if hasattr(method, "encoder"):
            raise UsageError("HeteroSSFL builds the method's networks: give one that is not built")
        sibling = "tiny_cnn" if method.architecture == "small_cnn" else "resnet34"
        methods = [method]
        for architecture in [sibling] if self.encoders is None else self.encoders:
            methods.append(other := copy.deepcopy(method))
            other.architecture, other.weights_file = architecture, None
            other.encoder_code = None
            other.pretrained = method.pretrained and architecture.startswith("timm/")
        return methods

    def send(self, round: Round, client: Client) -> Message:
        return Message(extras=round.state)

    def download(self, site: Site) -> None:
        model, kernel = site.model_as(KernelAlignedBYOL), site.received.extras.get("kernel")
        images, old_kernel = model.public or (site.public[: self.images], None)
        model.public = None if kernel is None else (images, refilled(old_kernel, kernel))

    def upload(self, site: Site) -> Update:
        features = embed(site.model.encoder, site.public[: self.images])
        return replace(super().upload(site), extras={"features": features})

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        """Stores the weighted mean of the clients' kernels, and changes no weights."""

        def as_kernel(update: Update) -> Update:
            # CKA centres it anyway, and float32 holds it far better without the features' mean.
            features = update.extras["features"] - update.extras["features"].mean(dim=0)
            return Update(update.client, {"kernel": features @ features.T}, update.weight)

        images = len(round.public[: self.images])
        like = {"kernel": torch.empty(images, images, device=round.public.device)}
        round.state |= uploads.mean(as_kernel, like)
        return {}


@in_float32
def cka(features: Tensor, kernel: Tensor) -> Tensor:
    """Returns the centred kernel alignment between N x D features and an N x N kernel.

    That is the cosine between the features' Gram matrix and the kernel, once the rows and the
    columns of both are centred.
    """
    centred = features - features.mean(dim=0)
    kernel = kernel - kernel.mean(dim=0) - kernel.mean(dim=1, keepdim=True) + kernel.mean()
    return unit((centred @ centred.T).flatten()) @ unit(kernel.flatten())
