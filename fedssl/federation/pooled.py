"""Training on all images in one place: the control that a federated run is held against."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from lightning.pytorch import LightningDataModule

from fedssl.data import Assignment, Batch, Batches, BatchPlan, ImageData, Views
from fedssl.data.batches import BatchSize
from fedssl.data.transforms import Transform, views_for
from fedssl.federation.federation import Federation
from fedssl.federation.subsets import keep_subsets
from fedssl.methods import Method
from fedssl.methods.context import Context
from fedssl.options.declaring import Configurable
from fedssl.options.limits import Range, Seed
from fedssl.options.marks import Changeable
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seed_globals, stream
from fedssl.site.loss_runners import Compile, choose_step
from fedssl.site.weights import take_from_first_rank


class Pooled(Configurable, LightningDataModule):
    """All training images in one place: `Trainer(max_epochs=n).fit(method, Pooled(data))`.

    It is a LightningDataModule that makes batches of views as a client does, so a method trains on
    it just as in a federation. Each epoch counts as a round. Several ranks share out each batch,
    with the same result as one.

    Args:
        data: The images.
        views: The augmentations; `Views()` by default, or a transform as for a `Federation`.
        batch_size: Images in a step; each gives two views, or --views.count.
        images_per_epoch: Images drawn for each epoch; by default all of them once.
        assignment: A partition whose rotations and visible labels the images keep.
        compile: Whether to compile the loss. auto does where the run is long enough to repay it.
        seed: Fixes the first weights, the order and the views.

    Example:
        >>> import fedssl
        >>> from lightning.pytorch import Trainer
        >>> pooled = fedssl.Pooled(fedssl.ImageData("demo", limit=100), batch_size=50)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn", hidden_dim=64)
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, **quiet)
        >>> trainer.fit(method, pooled)
        >>> trainer.global_step
        2
    """

    def __init__(
        self,
        data: ImageData,
        *,
        views: Views | Transform | None = None,
        batch_size: BatchSize = 128,
        images_per_epoch: Annotated[int | None, Range(at_least=2)] = None,
        assignment: Assignment | None = None,
        compile: Changeable[Compile] = "auto",
        seed: Seed[int] = 0,
    ) -> None:
        super().__init__()
        self.data, self.views, self.seed = data, views_for(views, data), seed
        self.compile = compile
        self.plan = BatchPlan(batch_size)
        self.images_per_epoch = images_per_epoch or 0
        self.assignment = assignment or keep_subsets(
            data, Assignment([np.arange(len(data.train))]), seed
        )
        self.visible_labels = data.visible_labels(self.assignment.members, seed)

    @classmethod
    def matching(cls, federation: Federation, as_one: bool = False) -> "Pooled":
        """Returns the centralised control for a federation, with all its clients' images pooled.

        An epoch has as many images as the federation trains on in an average round.

        Args:
            federation: The run whose images, views, visible labels and seed are used.
            as_one: Whether to multiply the batch size by the number of clients in a round.
        """
        return cls(
            federation.data,
            views=federation.views,
            batch_size=federation.plan.batch_size * (federation.clients_per_round if as_one else 1),
            images_per_epoch=max(round(federation.images_per_round()), 2),
            assignment=federation.assignment,
            compile=federation.client_compile,
            seed=federation.seed,
        )

    def identity(self) -> dict[str, int]:
        """Returns checksums of the data and its assignment, which a resumed run must match."""
        return {
            "data_fingerprint": self.data.fingerprint(),
            "assignment": self.assignment.checksum(),
        }

    def setup(self, stage: str) -> None:
        """Builds the Trainer's method for this data, and puts the images on the device."""
        assert self.trainer is not None
        method, ranks = self.trainer.lightning_module, Ranks.of(self.trainer)
        assert isinstance(method, Method)
        self.method, self.epochs = method, max(self.trainer.max_epochs or 0, 0)
        method.initialise(self.data.spec(1, self.views.normalisation), self.seed)
        method.use_views(self.views)
        if method.origin.is_own:  # a module that the user has made is not drawn from the seed
            take_from_first_rank(method, ranks)
        method.see_images(self.data, ranks)
        all_rows = np.sort(np.concatenate(self.assignment.members))
        self.rows = method.training_rows(all_rows, self.visible_labels)
        self.images_per_epoch = self.images_per_epoch or len(self.rows)
        self.labels = self.visible_labels.to(ranks.device)
        self.pixels = self.assignment.apply(self.data.train.pixels.to(ranks.device))
        sizes = Counter(map(len, self.draw(0).steps))
        steps = Counter({size: count * self.epochs for size, count in sizes.items()})
        method.use(Context(loss=choose_step(method, ranks, self.compile, steps)))

    def teardown(self, stage: str) -> None:
        self.method.use(Context())

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)

    def draw(self, epoch: int) -> Batches:
        """Returns the batches of this epoch, from as many passes over the images as it needs."""
        rng = stream(self.seed, "pooled", epoch)
        total, wanted = len(self.rows), self.images_per_epoch
        steps = []
        for done in range(0, wanted, total):
            size = max(min(total, wanted - done), 2)
            steps += self.plan.split(rng.permutation(self.rows)[:size])
        crops = self.method.crops_at(self.views.scale(Progress(epoch, self.epochs)))
        return Batches(self.pixels, steps, self.views, rng, labels=self.labels, crops=crops)


class _Epochs:
    """The data loader of `Pooled`.

    Each epoch follows from its number alone, so a resumed run draws what it would have.
    """

    def __init__(self, pooled: Pooled) -> None:
        self.pooled = pooled
        self.steps = len(pooled.draw(0))

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        assert self.pooled.trainer is not None
        epoch = self.pooled.trainer.current_epoch
        seed_globals(self.pooled.seed, "epoch", epoch)
        yield from self.pooled.draw(epoch)
