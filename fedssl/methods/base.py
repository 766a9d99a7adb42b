"""The base class of all methods: an encoder, a projector, and the optional loss terms.

A view is an augmented copy of an image. The cohort is the clients of one round, and a visit is one
client's training in one round.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedssl.data import UNLABELLED, Batch, Crops, DataSpec, ImageData, Views
from fedssl.errors import UsageError
from fedssl.methods.memory import check_memory
from fedssl.methods.terms import LabelTerm, Term, VerificationTerm
from fedssl.methods.trainable import Trainable
from fedssl.methods.trained_defaults import with_trained_defaults
from fedssl.methods.view_plan import ViewPlan, check_own_encoder, plan_views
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
from fedssl.options.user_code import is_shipped
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.seeding import seeded

UserVectors = Literal["moments", "clusters", "learned", "cohort"]
if TYPE_CHECKING:
    EncoderChoice = ModuleSource
else:  # the parser of flags would import whatever a value of a wider type names
    EncoderChoice = str

_MAX_WIDTH = 65_536
_NEEDS_A_CNN = Needs(
    "encoder",
    test=lambda name: name in ARCHITECTURES and name not in ("cct", "tiny_vit"),
    words="one of fedssl's ResNets or CNNs as `--encoder`",
) | Needs("method", test=lambda method: not method.trains_named_encoder, words="a student")
_NEEDS_BATCH_NORM = Needs(
    "encoder", test=lambda name: name not in ARCHITECTURES, words="an `--encoder` from elsewhere"
) | Needs("norm", "batch")
# A user's method may make its own use of these options, so it always passes.
_NEEDS_PROJECTION_HEAD = Needs(
    "method",
    test=lambda method: method.has_objective or not is_shipped(method),
    words="a `--method` with a projection head",
)
_NEEDS_LABEL_OBJECTIVE = Needs(
    "method",
    test=lambda method: (
        method.objective_within_labels is not Method.objective_within_labels
        or not is_shipped(method)
    ),
    words="a `--method` that has such an objective",
)


class Method(Trainable):
    """A self-supervised method: the networks and the loss that each client trains.

    A subclass overrides `objective`, which compares the N x D projections of two views of N images,
    or else `loss`, which is the whole step. Calling the method on N x C x H x W images returns the
    encoder's N x D features. The networks exist once `build` has run, which a federation sees to.

    Args:
        encoder: The network to train. It may be an architecture: resnet18, resnet34, resnet50,
            sprint_cnn, sprint_two_layers, student_cnn, medium_cnn, small_cnn, tiny_cnn, cct,
            tiny_vit or timm/NAME. It may be trained weights to start from, which make the other
            defaults gentler: a run folder, a weights file, or a hub's model such as
            timm/resnet18.a1_in1k. Or it may be a function of yours that returns any nn.Module, as
            my_module.make. In Python, give that function or the module itself.
        pretrained: Whether a timm encoder starts from its published weights, which it downloads. It
            does by default if its name has the tag of some weights. For a module of yours, this
            says that the module comes trained.
        encoder_weights: A file with the weights of that timm encoder, in place of a download. For a
            module of yours, this is a run or a state dict to start from.
        encoder_blocks: Keeps only so many of a ViT's first blocks. Its features are then the class
            token and the mean of the patches. A list, such as [8, 12], joins those of each listed
            block.
        norm: The normalisation layers of a ResNet or CNN. Other encoders keep their own.
        adapter: Which part of the encoder trains. By default all of it does.
        frozen_statistics: Whether the encoder's BatchNorm keeps the statistics that it came with.
        user_verification: The weight of the loss for naming the client from each view. 0 gives the
            Local variant of the method, and more than 0 the Federated one.
        user_temperature: Divides the cosine logits of that loss. By default it is 0.2 with moments
            and clusters, and otherwise 1.
        user_vectors: What stands for the other clients in that loss. With moments, it is the first
            two moments of the cohort's mean embeddings. With clusters, it is the cohort's shares of
            learned clusters. With learned, it is a learned vector for each client, as in the paper.
            With cohort, it is each client's mean embedding, which everyone then sees.
        user_images: Over how many of its images a client takes that mean embedding.
        label_weight: The weight of the loss for predicting an image's label from each view.
        label_contrast: The weight of the objective among the images that share a label.
        hidden_dim: The width of the hidden layers of the projector and of the other heads.
        projection_dim: The width of the projections. By default it is the method's own.
        head_norm: The normalisation in the projector. By default it is the method's own.

    Attributes:
        crops: The views that the method wants of each image. The first entry arrives as
            `batch.views`, and the others as `batch.more_views`. `build` may set them.
        terms: The losses that `extra_terms` adds to the objective, where the data calls for them.
        client_local: The names of the modules, parameters and buffers that each client keeps to
            itself.
        per_image: The names of the buffers that have a row for each training image. Each client
            keeps its own images' rows.
        spec: The facts about the data that the networks were built for.

    Example:
        >>> import fedssl
        >>> class Alignment(fedssl.Method):
        ...     def objective(self, z1, z2):
        ...         return (z1 - z2).square().mean()
        >>> method = Alignment(encoder="tiny_cnn", hidden_dim=64)
        >>> method.build(fedssl.DataSpec(image_size=32))
        >>> method(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 256])
    """

    crops: Sequence[Crops] = (Crops(),)
    terms: Sequence[Term] = (VerificationTerm(), LabelTerm())
    client_local: tuple[str, ...] = ()
    per_image: ClassVar[tuple[str, ...]] = ()
    default_projection_dim: ClassVar[int] = 128
    default_head_norm: ClassVar[HeadNorm] = "none"

    # Whether the projector also ends with its norm.
    has_output_norm: ClassVar[bool] = False
    # A class whose `loss` never calls `objective` sets this to False, so that a subclass which
    # overrides `objective` in vain is refused.
    has_objective: ClassVar[bool] = True
    # Whether images without a visible label are left out of the batches.
    labelled_only = False
    # These hooks may assume two views. A class that overrides one takes more views only if it also
    # defines `many_view_objective`.
    two_view_hooks: ClassVar[tuple[str, ...]] = (
        "objective",
        "objective_of",
        "extra_terms",
        "loss_of",
        "loss",
    )
    # Whether the loss works on views of any size, so that they may grow over the rounds.
    takes_any_size: ClassVar[bool] = True
    # Whether the network that it trains is the one that --encoder names. In distillation that one
    # is the teacher, so a resumed run cannot take it from the run's own encoder file.
    trains_named_encoder: ClassVar[bool] = True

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
        label_contrast: Annotated[
            NonNegative[float], Needs("data.label_fraction"), _NEEDS_LABEL_OBJECTIVE
        ] = 1.0,
        hidden_dim: Annotated[
            int,
            Range(at_least=4, at_most=_MAX_WIDTH),
            _NEEDS_PROJECTION_HEAD | Needs("method.user_verification"),
        ] = 2048,
        projection_dim: Annotated[
            int | None, Range(at_least=2, at_most=_MAX_WIDTH), _NEEDS_PROJECTION_HEAD
        ] = None,
        head_norm: Annotated[HeadNorm | None, _NEEDS_PROJECTION_HEAD] = None,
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
        # The projector's last layer is held four times: as weights, as their gradient, in the
        # global model and in the round's sum.
        values_held = 4 * hidden_dim * self.projection_dim
        check_memory("method.hidden_dim times --method.projection_dim", values_held)
        self.spec = DataSpec()
        self._is_mixed = False
        self._view_plan = ViewPlan()

    # The hooks for the loss.

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        """Returns the loss on the N x D float32 projections of the two views of `self.batch`.

        It is called once in each step.
        """
        raise NotImplementedError(f"{type(self).__name__} must override objective or loss")

    def many_view_objective(self, views: Tensor) -> Tensor:
        """Returns the loss on V x N x D projections, in place of `objective` if V is above 2.

        A method whose objective keeps no state can return `self.mean_over_pairs(views)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override many_view_objective")

    def loss(self, batch: Batch) -> Tensor:
        """Returns the whole loss of one step, on a batch with V x N x C x H x W `views`."""
        return self.loss_of(self.encoder(batch.views.flatten(0, 1)), batch)

    # What those hooks can call.

    def loss_of(self, features: Tensor, batch: Batch) -> Tensor:
        """Returns the whole loss, given the encoder's (V N) x D features of the batch's views."""
        return self.objective_of(features, batch) + self.extra_terms(features, batch)

    def objective_of(self, features: Tensor, batch: Batch) -> Tensor:
        """Projects the (V N) x D features of all views, and returns the objective in float32."""
        z1, z2, *more = self.projector(features).float().chunk(self._views_compared(batch))
        self.batch, self._is_mixed = batch, torch.is_autocast_enabled(z1.device.type)
        with torch.autocast(z1.device.type, enabled=False):
            if more:
                loss = self.many_view_objective(torch.stack([z1, z2, *more]))
            else:
                loss = self.objective(z1, z2)
            self.track("train/objective", loss)
            if self.spec.labelled and self.label_contrast > 0:
                within_labels = self.objective_within_labels(z1, z2, batch.labels)
                # Without this factor, a few labelled images would outweigh all the others.
                labelled_share = (batch.labels != UNLABELLED).float().mean()
                loss = loss + self.label_contrast * labelled_share * within_labels
        return loss

    def mean_over_pairs(self, views: Tensor) -> Tensor:
        """Returns the mean of `objective` over all pairs among V x N x D projections."""
        return torch.stack([self.objective(z1, z2) for z1, z2 in combinations(views, 2)]).mean()

    def extra_terms(self, features: Tensor, batch: Batch) -> Tensor:
        """Returns the sum of the `terms` on the (V N) x D features of V views of N images.

        Each term is summed over the views. If --views.count asks for more than two, they together
        weigh as two do, as they do in the objective.
        """
        means = features.new_zeros((), dtype=torch.float32)
        for term in self.terms:
            if (head := getattr(self, term.name)) is not None:
                means = means + term.loss(self, head, features, batch)
        views = len(features) // len(batch)
        return views * 2 / self._views_compared(batch) * means

    def mixed_precision(self, tensor: Tensor) -> torch.autocast:
        """Returns a context that restores the encoder's precision, on this tensor's device.

        `objective` runs in float32, so use this around a network that it calls, such as a
        predictor.
        """
        return torch.autocast(tensor.device.type, enabled=self._is_mixed)

    # Networks and state.

    def build(self, spec: DataSpec) -> None:
        """Makes the networks for data with these facts. A subclass calls this, and adds more."""
        self.spec = spec
        self.encoder = self.origin.encoder(self.norm, spec.image_size, spec.channels, spec.reading)
        if spec.normalisation and (self.origin.is_own or not self.origin.is_trained):
            self.encoder.set_scaling(*spec.normalisation)
        check_size(self.encoder.architecture, spec.image_size)
        self._adapt()
        self.projector = self.make_projector(self.encoder.feature_dim)
        for term in self.terms:
            # A head that is None is registered too, so that one which is made later has the same
            # place in the order of the parameters.
            self.add_module(term.name, term.head_for(self, None))

    def make_projector(self, feature_dim: int) -> nn.Module:
        """Returns the network from N x `feature_dim` features to the projections."""
        widths = feature_dim, self.hidden_dim, self.projection_dim
        return mlp(*widths, norm=self.head_norm, output_norm=self.has_output_norm)

    def expect_visits(self, are_rare: bool) -> None:
        """A hook that a federation calls before `build`, with whether clients miss most rounds."""

    def see_images(self, data: ImageData, ranks: Ranks) -> None:
        """A hook to compute something from the training images, once before training.

        It runs on each machine that holds images, and its results are not sent anywhere.
        """

    def on_first_visit(self) -> None:
        """A hook to set up a client's own state in its first round, from the global weights."""

    def objective_within_labels(self, z1: Tensor, z2: Tensor, labels: Tensor) -> Tensor | float:
        """Returns the objective on the labelled images, with only those of one label as negatives.

        A method that has no such form adds nothing.
        """
        return 0.0

    # What a federation, or pooled training, calls.

    def initialise(self, spec: DataSpec, seed: int) -> None:
        """Builds the networks from the seed. Existing ones stay, and gain any missing head."""
        self.run_seed = seed
        with seeded(seed, "weights"):
            if not hasattr(self, "encoder"):
                self.build(spec)
                self._adapt()  # a subclass may have put in an encoder of its own
                self._check_normalisation()
                if type(self.encoder) is not Encoder:
                    note_inputs(self.encoder, spec.image_size, spec.channels, spec.reading)
            elif spec != self.spec:
                self._take_other_data(spec)

    @property
    def origin(self) -> Origin:
        """Where the encoder's architecture and first weights come from."""
        start = self.pretrained, self.weights_file, self.encoder_blocks
        return Origin(self.architecture, *start, self.encoder_code)

    @property
    def meets_cohort(self) -> bool:
        """Whether it needs the mean embeddings of the round's clients before it trains."""
        return isinstance(getattr(self, "verifier", None), CohortVerification)

    def use_views(self, views: Views) -> None:
        """Takes on the number and the size of the run's views, or refuses those it cannot use."""
        self._view_plan = plan_views(self, views)
        check_own_encoder(self, views)

    def crops_at(self, scale: float) -> Sequence[Crops]:
        """Returns the views to make in this run, with each side multiplied by about this scale."""
        return self._view_plan.crops(self, scale)

    def check_many_views(self) -> None:
        """Refuses more than two views, unless the method's loss is known to handle them.

        The last class that overrides one of `two_view_hooks` must also define
        `many_view_objective`. Otherwise a subclass with a two-view loss of its own would silently
        train with its parent's.
        """
        hooks = {"many_view_objective", *self.two_view_hooks}
        last_to_override = next(cls for cls in type(self).__mro__ if hooks & vars(cls).keys())
        if last_to_override is Method or "many_view_objective" not in vars(last_to_override):
            remedy = ", or give the class a many_view_objective" if self.has_objective else ""
            raise UsageError(
                f"--method {type(self).__name__} has no loss for more than two views: drop "
                f"--views.count{remedy}"
            )

    def online(self) -> nn.Module:
        """Returns the encoder and the projector as one network, from images to projections."""
        return nn.Sequential(self.encoder, self.projector)

    def training_rows(self, rows: np.ndarray, labels: Tensor) -> np.ndarray:
        """Returns those of a client's rows of the training set that the method trains on."""
        if not self.labelled_only:
            return rows
        return rows[(labels[rows] != UNLABELLED).cpu().numpy()]

    # Lightning's hooks.

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def train(self, mode: bool = True) -> Self:
        hold_statistics(super().train(mode))
        return self

    def setup(self, stage: str) -> None:
        if not hasattr(self, "encoder"):
            raise UsageError("fit on fedssl.Pooled(data), or call method.build(DataSpec()) first")

    def _adapt(self) -> None:
        """Lets the adapter freeze or change the encoder, but only once for each encoder."""
        trains_everything = type(self.adapter) is Full and not self.frozen_statistics
        if not trains_everything and not vars(self.encoder).get("is_adapted"):
            self.adapter.adapt(self.encoder)
            freeze(self.encoder, self.frozen_statistics)
            vars(self.encoder)["is_adapted"] = True

    def _check_normalisation(self) -> None:
        """Refuses a transform's `Normalize` if `build` left no `Encoder` that could apply it."""
        has_encoder = any(isinstance(module, Encoder) for module in self.encoder.modules())
        if self.spec.normalisation and not has_encoder:
            raise UsageError(
                f"the views' Normalize cannot reach the module that {type(self).__name__}.build "
                "makes: give that module as --encoder, or move the normalisation into it"
            )

    def _take_other_data(self, spec: DataSpec) -> None:
        """Keeps the built networks for other data, and remakes the heads that no longer fit."""
        if any(len(self.get_buffer(name)) < spec.images for name in self.per_image):
            raise UsageError(
                f"this {type(self).__name__} was built for {self.spec.images} images, and keeps a "
                f"row for each of the {spec.images}: give one that is not built"
            )
        self.spec = spec
        for term in self.terms:
            head = term.head_for(self, getattr(self, term.name, None))
            setattr(self, term.name, head and head.to(self.device))

    def _views_compared(self, batch: Batch) -> int:
        """Returns among how many views the objective compares.

        A method whose `crops` list another number than two arranges its features as two views
        itself.
        """
        return max(len(batch.views), 2) if self.crops[0].count == 2 else 2

    def _refuse_unused_objective(self) -> None:
        """Refuses a subclass that overrides `objective` if its parent's `loss` never calls that."""
        cls = type(self)
        owner: Any = next(base for base in cls.__mro__ if "loss" in vars(base))
        if vars(owner).get("has_objective") is False and cls.objective is not owner.objective:
            raise UsageError(
                f"{cls.__name__} overrides objective, which {owner.__name__} never calls as it "
                "compares no two projections: override loss(batch) instead"
            )
