"""A labelled set that is dealt out to sites with few labels, and heads on its features."""

import runpy
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegressionCV
from torch import Tensor

import fedssl
from fedssl.evaluation.features import Features
from fedssl.heads.fitted import Fitted
from fedssl.heads.fitting import fit
from fedssl.heads.gate.gate import Gate
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.site import HeadSite
from fedssl.heads.site_images import SiteImages
from fedssl.heads.sums import add_up
from fedssl.heads.tasks import Classes
from fedssl.models import Encoder
from fedssl.options.layers import read_arguments
from fedssl.run.building import configure

ROOT = Path(__file__).parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples/few_label_sites.py"))
GUIDE = configure(read_arguments([f"--config={ROOT}/configs/adapt.yaml", "--data.source=sites"]))
SITES, TEST_IMAGES = 5, 1000


def guides_encoder() -> Encoder:
    return GUIDE.origin.encoder("group", GUIDE["data.image_size"], 3).eval()


def guides_settings(encoder: Encoder) -> Settings:
    rounds, spectral = GUIDE["classifier.self_training"], GUIDE["classifier.spectral"]
    blocks = encoder.joined_blocks
    return Settings(self_training=rounds, spectral=spectral, blocks=blocks, has_sites=True)


def features_of(source: str, encoder: Encoder, images: int, has_sites: bool = False) -> Features:
    """A source that has sites keeps them, and has three tenths of its images held out."""
    more = (
        {"sites": True, "test_fraction": 0.3, "group": "none"} if has_sites else {"limit": images}
    )
    data = fedssl.ImageData(source, val_fraction=0, image_size=encoder.image_size, **more)
    return Features(encoder, data, is_kept=True)


def held_out(features: Features) -> tuple[Tensor, Tensor]:
    return features.labelled("test", torch.arange(len(features.data.test))[:TEST_IMAGES])


@dataclass
class Dealt:
    """The sites and labels that examples/few_label_sites.py gives, without writing the folders.

    Attributes:
        known: The rows of the training images that have their label.
        owners: The site of each training image.
    """

    features: Features
    known: Tensor
    owners: Tensor

    @classmethod
    def of(cls, features: Features, labels: int, seed: int) -> "Dealt":
        data, known = features.data, []
        owners = torch.zeros(len(data.train), dtype=torch.int64)
        splits = {"train": data.train, "test": data.test}
        dealt = EXAMPLE["deal"](splits, len(data.classes), SITES, labels, seed)
        for split, row, site, is_labelled in dealt:
            if split == "train":
                owners[row] = site
                known += [row] * is_labelled
        own = torch.from_numpy(data.train.sites) if data.site_names else owners
        return cls(features, torch.tensor(known, dtype=torch.int64), own)

    def pooled(self, settings: Settings) -> HeadSite:
        task = Classes().bind(Outputs(self.features.data.classes), settings)
        return HeadSite(task, self._holding(torch.arange(len(self.owners))))

    def fit(self, settings: Settings) -> Fitted:
        """With a gate, each site answers for itself as under masks."""
        sites = [self.pooled(settings)]
        task = sites[0].task
        if settings.is_gated:
            holdings = [self._holding((self.owners == k).nonzero()[:, 0]) for k in range(SITES)]
            gates = (Gate(own, task.outputs, Ledgers(), "site", bytes(32), 3) for own in holdings)
            sites = [HeadSite(task, gate.images, gate) for gate in gates]
        fitted = fit(task, lambda *asked: add_up(s.answer(*asked) for s in sites), is_whole=False)
        assert fitted
        return fitted

    def accuracy(self, settings: Settings, **changes: object) -> float:
        return accuracy(self.fit(replace(settings, **changes)), *held_out(self.features))  # type: ignore[arg-type]

    def scikit_learn(self) -> float:
        """On DINOv2's usual feature, the last class token, with the penalty by cross-validation."""
        train, test = self.features.labelled("train", self.known), held_out(self.features)
        model = cross_validated().fit(self._class_token(train[0]).numpy(), train[1].numpy())
        guesses = model.predict(self._class_token(test[0]).numpy())
        return 100 * float((guesses == test[1].numpy()).mean())

    def _class_token(self, features: Tensor) -> Tensor:
        return F.normalize(features.chunk(2 * len(GUIDE["encoder_blocks"]), dim=1)[-2])

    def _holding(self, rows: Tensor) -> SiteImages:
        is_known, features = torch.isin(rows, self.known), self.features
        splits = {"train": rows[is_known], "unlabelled": rows[~is_known], "all": rows}
        return SiteImages(
            lambda places: features.of("train", places),
            features.data.train.labels,
            torch.arange(len(self.owners)),
            splits | {"val": rows[:0], "test": rows[:0]},
            torch.clone,
            columns=["label"],
            views=lambda places: features.of_views("train", places),
            sites=self.owners,
        )


def accuracy(fitted: Fitted, features: Tensor, labels: Tensor) -> float:
    return 100 * float((fitted.head(features).argmax(1) == labels).double().mean())


def cross_validated() -> LogisticRegressionCV:
    return LogisticRegressionCV(Cs=[1, 10, 100, 1e3, 1e4], scoring="neg_log_loss", max_iter=500)


def summed_up(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{spread}"
