"""What all methods share: an encoder, a projector and the optional loss terms."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedssl.data import UNLABELLED, Batch, Crops, DataSpec, ImageData, Views
from fedssl.data.transforms import TransformViews
from fedssl.errors import UsageError
from fedssl.methods.memory import check_memory
from fedssl.methods.terms import NameTheClient, PredictTheLabel, Term
from fedssl.methods.trainable import Trainable
from fedssl.methods.trained_defaults import with_trained_defaults
from fedssl.models import Encoder, mlp
from fedssl.models.adapters import Adapter, Full
from fedssl.models.encoders import ARCHITECTURES, EncoderNorm, check_size
from fedssl.models.export import note_inputs
from fedssl.models.freezing import freeze, hold_statistics
from fedssl.models.heads import CohortVerification, HeadNorm
from fedssl.models.origin import Origin
from fedssl.models.own_encoder import ModuleSource
from fedssl.options.limits import Count, NonNegative, Positive, Range
from fedssl.options.marks import NAMES_FILE, NEEDS_CLIENTS, NEVER_SENT, Cancels, Needs
from fedssl.options.sizes import Size, as_size, longer_side, scaled, size_text
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.seeding import seeded

UserVectors = Literal["moments", "clusters", "learned", "cohort"]
if TYPE_CHECKING:
    EncoderChoice = ModuleSource
else:  # the parser of flags would import whatever a value of a wider type names
    EncoderChoice = str

_MAX_WIDTH = 65_536
_MOST_ENLARGEMENT = 2
_NEEDS_A_CNN = Needs(
    "encoder",
    test=lambda name: name in ARCHITECTURES and name not in ("cct", "tiny_vit"),
    words="one of fedssl's ResNets or CNNs as `--encoder`",
) | Needs("method", test=lambda method: not method.trains_named_encoder, words="a student")
_NEEDS_BATCH_NORM = Needs(
    "encoder", test=lambda name: name not in ARCHITECTURES, words="an `--encoder` from elsewhere"
) | Needs("norm", "batch")


class Method(Trainable):
    """A self-supervised method. Subclasses override `objective`, or the wider `loss`.

    Args:
        encoder: The architecture: resnet18, resnet34, resnet50, sprint_cnn, sprint_two_layers,
            student_cnn, medium_cnn, small_cnn, tiny_cnn, cct, tiny_vit or timm/NAME. Or what to
            start from: a run folder, a weights file, or a hub's model such as
            timm/resnet18.a1_in1k. That makes the other defaults gentler. Or a function of yours
            that returns any nn.Module, as my_module.make. In Python, give the function or a module.
        pretrained: Whether a timm encoder starts from its published weights, which it downloads.
            It does by default if the name has the tag of some weights. For a module of yours, it
            says that the module comes trained.
        encoder_weights: A file with the weights of that timm encoder, in place of a download. For a
            module of yours, a run or a state dict to start from.
        encoder_blocks: Keeps only so many of a ViT's first blocks. Its features are then the class
            token and the mean of the patches. A list, such as [8, 12], joins those of each block.
        norm: The normalisation layers of a ResNet or CNN. Other encoders keep their own.
        adapter: Which part of the encoder trains; `Full()` by default.
        frozen_statistics: Whether the encoder's BatchNorm keeps the statistics that it came with.
        user_verification: Weight of the loss for naming the client from each view. 0 gives the
            Local variant of the method, and above 0 the Federated.
        user_temperature: Divides the cosine logits of that loss. By default 0.2 with moments and
            clusters, and otherwise 1.
        user_vectors: What a client tells itself from in that loss: the summed moments of the
            cohort's mean embeddings, the cohort's summed shares of learned clusters, a learned
            vector for each client as in the paper, or each mean embedding of the cohort, which
            everyone then sees.
        user_images: With cohort, how many of its images a client takes its mean over.
        label_weight: Where training sees labels, the weight of predicting them from each view.
        label_contrast: Where training sees labels, the weight of the objective among images that
            share one.
        hidden_dim: Width of the heads' hidden layers.
        projection_dim: Width of the projections. By default the method's own.
        head_norm: Normalisation in the projector. By default the method's own.
    """

    # The views that it wants: `batch.views`, and then `batch.more_views`. `build` may set them.
    crops: Sequence[Crops] = (Crops(),)
    # What `extra_terms` adds to the loss, where the data calls for it.
    terms: Sequence[Term] = (NameTheClient(), PredictTheLabel())
    # False beside a `loss` that never calls `objective`, so that overriding that is refused.
    has_objective: ClassVar[bool] = True
    # The modules, parameters and buffers, by name, that each client keeps to itself.
    client_local: tuple[str, ...] = ()
    # Buffers with a row for each training image. Each client keeps its own images' rows.
    per_image: ClassVar[tuple[str, ...]] = ()
    # Whether images without a visible label are left out of the batches.
    labelled_only = False
    # The hooks that may assume two views. Whoever overrides one must say what more views mean.
    two_view_hooks: ClassVar[tuple[str, ...]] = (
        "objective",
        "objective_of",
        "extra_terms",
        "loss_of",
        "loss",
    )
    # Whether its loss works on views of any size, so that they may grow over the rounds.
    takes_any_size: ClassVar[bool] = True
    # Whether what it trains and saves is the --encoder, so that a resumed run can start from that.
    trains_named_encoder: ClassVar[bool] = True
    default_projection_dim: ClassVar[int] = 128
    default_head_norm: ClassVar[HeadNorm] = "none"
    # Whether the projector also ends with that norm.
    has_output_norm: ClassVar[bool] = False

    verifier: Any
    label_head: nn.Module | None

    @with_trained_defaults
    def __init__(
        self,
        *,
        encoder: Annotated[
            EncoderChoice, Cancels("encoder_blocks"), Cancels("candidates")
        ] = "resnet18",
        pretrained: Annotated[bool, NEVER_SENT] = False,
        encoder_weights: Annotated[str | None, NAMES_FILE, NEVER_SENT] = None,
        encoder_blocks: int | list[int] | None = None,
        norm: Annotated[EncoderNorm, _NEEDS_A_CNN] = "group",
        adapter: Adapter | None = None,
        frozen_statistics: Annotated[bool, _NEEDS_BATCH_NORM] = False,
        user_verification: Annotated[NonNegative[float], NEEDS_CLIENTS] = 0.0,
        user_temperature: Annotated[
            Positive[float | None], Needs("method.user_verification")
        ] = None,
        user_vectors: Annotated[UserVectors, Needs("method.user_verification")] = "moments",
        user_images: Annotated[Count[int], Needs("method.user_vectors", "cohort")] = 32,
        label_weight: Annotated[NonNegative[float], Needs("data.label_fraction")] = 1.0,
        label_contrast: Annotated[NonNegative[float], Needs("data.label_fraction")] = 1.0,
        hidden_dim: Annotated[int, Range(at_least=4, at_most=_MAX_WIDTH)] = 2048,
        projection_dim: Annotated[int | None, Range(at_least=2, at_most=_MAX_WIDTH)] = None,
        head_norm: HeadNorm | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._refuse_unused_objective()
        origin = Origin.of(encoder, pretrained, encoder_weights, encoder_blocks)
        origin.check()
        self.architecture, self.pretrained = origin.name, pretrained
        self.weights_file, self.encoder_blocks = origin.weights, encoder_blocks
        self.encoder_code = origin.given_code
        if origin.given_code:
            self.made_with["encoder"] = origin.name
        self.norm, self.hidden_dim = norm, hidden_dim
        self.adapter, self.frozen_statistics = adapter or Full(), frozen_statistics
        self.user_verification = user_verification
        is_from_sums = user_vectors in ("moments", "clusters")
        self.user_temperature = user_temperature or (0.2 if is_from_sums else 1.0)
        self.user_vectors, self.user_images = user_vectors, user_images
        self.label_weight, self.label_contrast = label_weight, label_contrast
        self.projection_dim = projection_dim or self.default_projection_dim
        self.head_norm = head_norm or self.default_head_norm
        # Each is held as a weight, its gradient, the global copy and the round's sum.
        held = 4 * hidden_dim * self.projection_dim
        check_memory("method.hidden_dim times --method.projection_dim", held)
        self.spec = DataSpec()
        self._is_mixed = False
        self._view_count, self._view_scale = 2, 1.0
        self._transform_crops: Sequence[Crops] = ()

    # The hooks for the loss.

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        """The loss on the float32 projections of the two views of `self.batch`, once a step."""
        raise NotImplementedError(f"{type(self).__name__} must override objective or loss")

    def many_view_objective(self, views: Tensor) -> Tensor:
        """Takes the place of `objective` with more than two views, whose projections are V x N x D.

        A method whose objective keeps no state can return `self.mean_over_pairs(views)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override many_view_objective")

    def loss(self, batch: Batch) -> Tensor:
        """The whole loss of one step."""
        return self.loss_of(self.encoder(batch.views.flatten(0, 1)), batch)

    # What they can call.

    def loss_of(self, features: Tensor, batch: Batch) -> Tensor:
        return self.objective_of(features, batch) + self.extra_terms(features, batch)

    def objective_of(self, features: Tensor, batch: Batch) -> Tensor:
        """Project the features of all views, and take the objective in float32."""
        z1, z2, *more = self.projector(features).float().chunk(self._views_compared(batch))
        self.batch, self._is_mixed = batch, torch.is_autocast_enabled(z1.device.type)
        with torch.autocast(z1.device.type, enabled=False):
            if more:
                loss = self.many_view_objective(torch.stack([z1, z2, *more]))
            else:
                loss = self.objective(z1, z2)
            self.track("train/objective", loss)
            if self.spec.labelled and self.label_contrast > 0:
                within = self.objective_within_labels(z1, z2, batch.labels)
                share = (batch.labels != UNLABELLED).float().mean()  # or a few outweigh all
                loss = loss + self.label_contrast * share * within
        return loss

    def mean_over_pairs(self, views: Tensor) -> Tensor:
        """Returns the mean of `objective` over all pairs among V x N x D projections."""
        return torch.stack([self.objective(z1, z2) for z1, z2 in combinations(views, 2)]).mean()

    def extra_terms(self, features: Tensor, batch: Batch) -> Tensor:
        """The `terms`, each summed over the views, from a row of features for each view.

        With --views.count, all views together weigh as two do, as they do in the objective.
        """
        means = features.new_zeros((), dtype=torch.float32)
        for term in self.terms:
            if (head := getattr(self, term.name)) is not None:
                means = means + term.loss(self, head, features, batch)
        return len(features) // len(batch) * 2 / self._views_compared(batch) * means

    def mixed_precision(self, beside: Tensor) -> torch.autocast:
        """For a network that runs within `objective`: the precision that the encoder had."""
        return torch.autocast(beside.device.type, enabled=self._is_mixed)

    # Networks and state.

    def build(self, spec: DataSpec) -> None:
        """Make the networks. What depends on the data reaches the method here."""
        self.spec = spec
        self.encoder = self.origin.encoder(self.norm, spec.image_size, spec.channels, spec.reading)
        if spec.normalisation and (self.origin.is_own or not self.origin.is_trained):
            self.encoder.set_scaling(*spec.normalisation)
        check_size(self.encoder.architecture, spec.image_size)
        self._adapt()
        self.projector = self.make_projector(self.encoder.feature_dim)
        for term in self.terms:
            # Even without a head, so that a later one has the same place among the parameters.
            self.add_module(term.name, term.head_for(self, None))

    def make_projector(self, feature_dim: int) -> nn.Module:
        widths = feature_dim, self.hidden_dim, self.projection_dim
        return mlp(*widths, norm=self.head_norm, output_norm=self.has_output_norm)

    def expect_visits(self, are_rare: bool) -> None:
        """Told by a federation: whether a client misses most of the rounds."""

    def see_images(self, data: ImageData, ranks: Ranks) -> None:
        """Called on the device before training, wherever the images are. Nothing is exchanged."""

    def on_first_visit(self) -> None:
        """Start a new client's local state. The shared weights are the global ones by now."""

    def objective_within_labels(self, z1: Tensor, z2: Tensor, labels: Tensor) -> Tensor | float:
        """The objective on the labelled images, with those of the same label as negatives."""
        return 0.0

    # For whoever trains it.

    def initialise(self, spec: DataSpec, seed: int) -> None:
        """Build the networks from the seed. Those that exist stay, and gain what the data needs."""
        self.run_seed = seed
        with seeded(seed, "weights"):
            if not hasattr(self, "encoder"):
                self.build(spec)
                self._adapt()  # a subclass may have put in an encoder of its own
                if type(self.encoder) is not Encoder:
                    note_inputs(self.encoder, spec.image_size, spec.channels, spec.reading)
            elif spec != self.spec:
                self._take_other_data(spec)

    @property
    def origin(self) -> Origin:
        start = self.pretrained, self.weights_file, self.encoder_blocks
        return Origin(self.architecture, *start, self.encoder_code)

    @property
    def meets_cohort(self) -> bool:
        """Whether it needs the mean embeddings of the round's clients before it trains."""
        return isinstance(getattr(self, "verifier", None), CohortVerification)

    def use_views(self, views: Views) -> None:
        """Take the number and the size of the run's views, or refuse those that it cannot use."""
        self._transform_crops = ()
        if isinstance(views, TransformViews):
            self._use_transform(views)
            return
        name, side = type(self).__name__, longer_side(self.spec.image_size)
        if views.count > 2:
            self._check_many_views()
        if not self.takes_any_size and (views.first_scale != 1 or views.size not in (None, side)):
            flag = "first_scale" if views.first_scale != 1 else "size"
            raise UsageError(f"--method {name} needs views of one size: drop --views.{flag}")
        if (views.size or side) > _MOST_ENLARGEMENT * side:
            raise UsageError(
                f"--views.size {views.size} would only enlarge images of {side} pixels: lower it, "
                "or raise --data.image_size"
            )
        nearest = longer_side(
            self._size_near(scaled(self.spec.image_size, (views.size or side) / side))
        )
        if views.size and nearest != views.size:
            raise UsageError(
                f"--encoder {self.architecture} cannot take --views.size {views.size}: "
                f"use {nearest}"
            )
        self._view_count, self._view_scale = views.count, (views.size or side) / side

    def crops_at(self, scale: float) -> Sequence[Crops]:
        """Returns `crops` in the run's number and size, with each side at about this share."""
        if self._transform_crops:
            return self._transform_crops
        wanted, scale = list(self.crops), scale * self._view_scale
        if self._view_count > 2:
            wanted[0] = replace(wanted[0], count=self._view_count)
        if scale == 1:
            return wanted
        return [
            replace(crops, size=self._size_near(scaled(crops.size or self.spec.image_size, scale)))
            for crops in wanted
        ]

    def online(self) -> nn.Module:
        """The encoder and projector as one network."""
        return nn.Sequential(self.encoder, self.projector)

    def training_rows(self, rows: np.ndarray, labels: Tensor) -> np.ndarray:
        return rows[(labels[rows] != UNLABELLED).cpu().numpy()] if self.labelled_only else rows

    # Lightning's side.

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def train(self, mode: bool = True) -> Self:
        hold_statistics(super().train(mode))
        return self

    def setup(self, stage: str) -> None:
        if not hasattr(self, "encoder"):
            raise UsageError("fit on fedssl.Pooled(data), or call method.build(DataSpec()) first")

    def _adapt(self) -> None:
        is_whole = type(self.adapter) is Full and not self.frozen_statistics
        if not is_whole and not vars(self.encoder).get("is_adapted"):
            self.adapter.adapt(self.encoder)
            freeze(self.encoder, self.frozen_statistics)
            vars(self.encoder)["is_adapted"] = True

    def _take_other_data(self, spec: DataSpec) -> None:
        if any(len(self.get_buffer(name)) < spec.images for name in self.per_image):
            raise UsageError(
                f"this {type(self).__name__} was built for {self.spec.images} images, and keeps a "
                f"row for each of the {spec.images}: give one that is not built"
            )
        self.spec = spec
        for term in self.terms:
            head = term.head_for(self, getattr(self, term.name, None))
            setattr(self, term.name, head and head.to(self.device))

    def _use_transform(self, views: TransformViews) -> None:
        """Takes the number and the size of the views that the user's transform makes."""
        name, image_size = type(self).__name__, self.spec.image_size
        self._transform_crops = views.crops_for(self.crops, name)
        if self._transform_crops[0].count > max(self.crops[0].count, 2):
            self._check_many_views()
        if len(self.spec.shape) != 3:
            return
        for crops in self._transform_crops:
            size = as_size(self.spec.view_shape(crops.size)[1:])
            made = f"the transform makes views of {size_text(size)} pixels"
            if longer_side(size) > _MOST_ENLARGEMENT * longer_side(image_size):
                raise UsageError(
                    f"{made}, but the images that it gets, and that the encoder is measured on, "
                    f"have {size_text(image_size)}: lower its size, or raise --data.image_size"
                )
            usable = self._size_near(size) if self.takes_any_size else image_size
            if usable != size:
                raise UsageError(
                    f"{made}, which {name} with --encoder {self.architecture} cannot take: give "
                    f"it the size {size_text(usable)}"
                )

    def _size_near(self, size: Size) -> Size:
        """Returns the nearest size that the encoder takes. A method's own module takes any."""
        return self.encoder.size_near(size) if isinstance(self.encoder, Encoder) else size

    def _views_compared(self, batch: Batch) -> int:
        """A method with `crops` of its own arranges its features as two views, however many."""
        return max(len(batch.views), 2) if self.crops[0].count == 2 else 2

    def _check_many_views(self) -> None:
        """A subclass that changes a two-view hook must not silently get its parent's loss."""
        hooks = {"many_view_objective", *self.two_view_hooks}
        latest = next(cls for cls in type(self).__mro__ if hooks & vars(cls).keys())
        if latest is Method or "many_view_objective" not in vars(latest):
            remedy = ", or give the class a many_view_objective" if self.has_objective else ""
            raise UsageError(
                f"--method {type(self).__name__} has no loss for more than two views: drop "
                f"--views.count{remedy}"
            )

    def _refuse_unused_objective(self) -> None:
        cls = type(self)
        owner: Any = next(base for base in cls.__mro__ if "loss" in vars(base))
        if vars(owner).get("has_objective") is False and cls.objective is not owner.objective:
            raise UsageError(
                f"{cls.__name__} overrides objective, which {owner.__name__} never calls as it "
                "compares no two projections: override loss(batch) instead"
            )
