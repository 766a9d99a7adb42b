"""The table of docs/results/few-labels.md: `python -m benchmarks.patients BLOOD ULTRASOUND`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import Tensor, nn

import fedssl
from benchmarks.adapt import summed_up
from fedssl.evaluation import embed
from fedssl.heads.fitting import fit
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.site import HeadSite
from fedssl.heads.site_images import SiteImages
from fedssl.heads.tasks import Classes, Groups
from fedssl.models.classifier import attention_pool
from fedssl.models.origin import Origin
from fedssl.reporting.tables import render

_CELLS, _TRAINED, _TESTED = 12, 100, 200
_FINDINGS = "erythroblast", "basophil", "eosinophil"  # one for each draw

# The features of each patient's images, and whether each patient is ill.
Patients = tuple[list[Tensor], np.ndarray]


def main(blood: Path, ultrasound: Path) -> None:
    """Prints the AUROC over patients, on the features of a frozen ResNet-18."""
    columns = {"Blood": _on_blood(blood), "Ultrasound": _on_ultrasound(ultrasound)}
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for column, draws in columns.items():
        for truths, scores in draws:
            for name, own in scores.items():
                found[name][column].append(100 * roc_auc_score(truths, own))
    rows = [[name, *map(summed_up, own.values())] for name, own in found.items()]
    print(render([["", *columns], *rows], "markdown"))


def _on_blood(source: Path) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """A made-up patient is 12 real cells. In an ill one, one of them is of the sought class."""
    data = fedssl.ImageData(str(source), limit=1500, image_size=96, val_fraction=0, group="none")
    features = [_features(images.pixels) for images in (data.train, data.test)]
    for seed, finding in enumerate(_FINDINGS):
        rng, drawn = np.random.default_rng(seed), []
        for images, own, count in zip(
            (data.train, data.test), features, (_TRAINED, _TESTED), strict=True
        ):
            is_sought = images.labels.numpy() == data.classes.index(finding)
            rows = np.resize(rng.permutation(np.flatnonzero(~is_sought)), (count, _CELLS))
            rows[::2, 0] = np.resize(rng.permutation(np.flatnonzero(is_sought)), count // 2)
            drawn.append((list(own[rows]), 1 - np.arange(count) % 2))
        yield drawn[1][1], _scores(drawn[0], drawn[1][0])


def _on_ultrasound(source: Path) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """A patient is ill if any scan shows a malignant lesion. Each draw is of five folds."""
    data = fedssl.ImageData(
        str(source / "labels.csv"), image_size=128, val_fraction=0, test_fraction=0
    )
    features, groups = _features(data.train.pixels), np.asarray(data.train.groups)
    is_malignant = data.train.labels.numpy() == data.classes.index("malignant")
    bags = [features[groups == group] for group in np.unique(groups)]
    truths = np.array([int(is_malignant[groups == group].any()) for group in np.unique(groups)])
    for seed in range(3):
        scores: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(bags)))
        for train, test in StratifiedKFold(5, shuffle=True, random_state=seed).split(bags, truths):
            patients = [bags[row] for row in train], truths[train]
            for name, own in _scores(patients, [bags[row] for row in test]).items():
                scores[name][test] = own
        yield truths, scores


def _features(pixels: fedssl.data.Pixels) -> Tensor:
    encoder = Origin("timm/resnet18.a1_in1k", pretrained=True).encoder("batch", pixels.shape[-1], 3)
    return F.normalize(embed(encoder, pixels))


def _scores(train: Patients, test: list[Tensor]) -> dict[str, np.ndarray]:
    """Returns each model's log-odds that a test patient is ill."""
    found = {}
    for name, pool in {
        "Mean, scikit-learn": torch.mean,
        "Maximum, scikit-learn": torch.amax,
    }.items():
        known, new = (np.stack([pool(bag, 0) for bag in bags]) for bags in (train[0], test))  # type: ignore[operator]
        model = LogisticRegressionCV(
            Cs=[1, 10, 100, 1e3], cv=3, scoring="neg_log_loss", max_iter=300
        )
        found[name] = model.fit(known, train[1]).decision_function(new)
    found["Attention network, pooled"] = _attention_network(train, test)
    groups = torch.cat([torch.full([len(bag)], row) for row, bag in enumerate(train[0])])
    features, places = torch.cat(train[0]), torch.arange(len(groups))
    splits = dict.fromkeys(("val", "test", "unlabelled"), places[:0]) | {"train": places}
    holding = SiteImages(features.__getitem__, torch.tensor(train[1])[groups], groups, splits, abs)
    for kind in (Classes, Groups):
        task = kind().bind(Outputs(["well", "ill"]), Settings())
        fitted = fit(task, HeadSite(task, holding).answer, is_whole=False)
        assert fitted
        sharpness = fitted.extras.get("sharpness", torch.zeros(2))
        each = (
            attention_pool(fitted.head(bag), sharpness, torch.zeros(len(bag)).long())[0]
            for bag in test
        )
        found[f"--task {kind.__name__.lower()}"] = torch.cat(list(each)).diff()[:, 0].numpy()
    return found


def _attention_network(train: Patients, test: list[Tensor]) -> np.ndarray:
    """Attention-based multiple-instance learning (Ilse et al., arXiv 1802.04712)."""
    torch.manual_seed(0)
    known = torch.cat(train[0])
    attend = nn.Sequential(nn.Linear(known.shape[1], 32), nn.Tanh(), nn.Linear(32, 1))
    classify = nn.Linear(known.shape[1], 1)

    def logits(bags: list[Tensor]) -> Tensor:
        members = torch.cat([torch.full([len(bag)], row) for row, bag in enumerate(bags)])
        features = (torch.cat(bags) - mean) / deviation
        weights = attend(features)[:, 0].exp()
        totals = torch.zeros(len(bags)).index_add(0, members, weights)
        return (
            torch.zeros(len(bags)).index_add(0, members, weights * classify(features)[:, 0])
            / totals
        )

    mean, deviation = known.mean(0), known.var(0).mean().sqrt()
    optimizer = torch.optim.Adam(
        [*attend.parameters(), *classify.parameters()], 2e-3, weight_decay=1e-2
    )
    for _ in range(80):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(
            logits(train[0]), torch.tensor(train[1]).float()
        ).backward()
        optimizer.step()
    return logits(test).detach().numpy()


if __name__ == "__main__":
    auto_cli(main)
