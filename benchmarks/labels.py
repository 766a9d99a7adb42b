"""Suggested labels, findings and the private classifier: `python -m benchmarks.labels`."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from sklearn.metrics import roc_auc_score
from torch import Tensor

import fedssl
from benchmarks.few_labels import (
    Dealt,
    cross_validated,
    features_of,
    guides_encoder,
    guides_settings,
    held_out,
    summed_up,
)
from fedssl.cli.commands.suggest import Suggest
from fedssl.data.pixels import Pixels
from fedssl.evaluation.features import Features, embed, labelled_rows
from fedssl.evaluation.risk import Labelled
from fedssl.heads.fitted import Fitted
from fedssl.heads.fitting import fit
from fedssl.heads.left_out_predictions import left_out_predictions
from fedssl.heads.private import PrivateSite
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.site import HeadSite
from fedssl.heads.site_images import SiteImages
from fedssl.heads.suggesting import choose_images_to_label
from fedssl.heads.tasks import Classes
from fedssl.models import Encoder
from fedssl.models.origin import Origin

_BATCH, _BATCHES, _RANDOM_SHARE = 50, 2, Suggest.random


def suggested(sources: list[str], seeds: tuple[int, ...] = (0, 1, 2), sites: bool = False) -> None:
    """The guide's test accuracy after two batches of 50 labels, beside its controls.

    Args:
        sources: Labelled sets, as --data.source. The guide gets 2,000 of their images.
        seeds: Each has its own random picks.
        sites: Whether the sources have sites of their own, which they then keep.
    """
    settings = guides_settings(encoder := guides_encoder())
    for source in sources:
        features, rows = features_of(source, encoder, 2000, sites), defaultdict(list)
        for seed in seeds:
            for name, score in _after_suggestions(Dealt.of(features, 0, seed), settings, seed):
                rows[name].append(score)
        for name, scores in rows.items():
            print(Path(source).name, name, summed_up(scores), sep=" | ", flush=True)


def private(source: str) -> None:
    """The private head on 10,000 labels and 8 blocks of DINOv2 at 70 pixels, over 3 draws."""
    encoder = Origin("facebook/dinov2-small", pretrained=True, blocks=8).encoder("group", 70, 3)
    train, test = _features(source, encoder, 10_000)
    known = torch.arange(len(train[1]))
    site = _site(train, known, Settings())
    print(f"no noise | {_accuracy(fit(site.task, site.answer, is_whole=False), test):.1f}")
    for epsilon in (8, 1):
        site = _site(train, known, Settings(epsilon=epsilon))
        heads = [fit(site.task, PrivateSite(site).answer) for _ in range(3)]
        print(epsilon, summed_up([_accuracy(head, test) for head in heads]), sep=" | ")


def unfamiliar(run: str, sources: list[str]) -> None:
    """The share of blanks, of noise and of each source's test images that the classifier marks."""
    classifier = fedssl.load_classifier(run)
    shape, size = (100, *classifier.encoder.input_shape), classifier.encoder.image_size
    kinds: dict[str, Pixels] = {
        "blanks": torch.randint(256, (100, 3, 1, 1), dtype=torch.uint8).expand(shape),
        "noise": torch.randint(256, shape, dtype=torch.uint8),
    }
    kinds |= {s: fedssl.ImageData(s, limit=300, image_size=size).test.pixels for s in sources}
    for kind, pixels in kinds.items():
        marked = classifier.predict_from_features(embed(classifier.encoder, pixels)).unfamiliar
        print(f"{Path(kind).name} | {100 * marked.double().mean():.1f}")


def findings(source: str, targets: list[str], labels: int = 300) -> None:
    """The mean AUROC of pooled scikit-learn on frozen DINOv2, with a run's split and labels."""
    data = fedssl.ImageData(source, targets=targets, image_size=224, val_fraction=0)
    encoder = Origin("facebook/dinov2-small", pretrained=True).encoder("group", 224, 3)
    features, areas = Features(encoder, data, is_kept=True), []
    train = features.labelled("train", labelled_rows(data, "train", limit=labels))
    test = features.labelled("test", labelled_rows(data, "test"))
    for column in (k for k, target in enumerate(data.targets) if not target.is_number):
        model = cross_validated().fit(F.normalize(train[0]).numpy(), train[1][:, column].numpy())
        scores = model.decision_function(F.normalize(test[0]).numpy())
        areas.append(roc_auc_score(test[1][:, column].numpy(), scores))
    print(f"{statistics.fmean(areas):.3f}")


def _site(train: Labelled, known: Tensor, settings: Settings) -> HeadSite:
    """Returns one site with all the images, of which the `known` rows have their labels."""
    (features, labels), rows = train, torch.arange(len(train[1]))
    task = Classes().bind(Outputs(list(map(str, range(int(labels.max()) + 1)))), settings)
    splits = {"train": known, "val": rows[:0], "unlabelled": rows[~torch.isin(rows, known)]}
    return HeadSite(task, SiteImages(features.__getitem__, labels, rows, splits, torch.clone))


def _features(source: str, encoder: Encoder, images: int) -> tuple[Labelled, Labelled]:
    data = fedssl.ImageData(source, limit=images, val_fraction=0, image_size=encoder.image_size)
    features = Features(encoder, data, is_kept=True)
    return (
        features.labelled("train", torch.arange(len(data.train))),
        features.labelled("test", torch.arange(len(data.test))),
    )


def _after_suggestions(dealt: Dealt, settings: Settings, seed: int) -> Iterator[tuple[str, float]]:
    """Picks as `suggest` does, and answers with the true labels."""
    rows, generator = torch.arange(len(dealt.owners)), torch.Generator().manual_seed(seed)
    features, known, fair, fitted = dealt.features.of("train", rows), rows[:0], rows[:0], None
    for _ in range(_BATCHES):
        free, doubts = torch.randperm(len(rows), generator=generator), None
        free, at_random = free[~torch.isin(free, known)], range(round(_RANDOM_SHARE * _BATCH))
        if fitted:
            first, second = fitted.head(features[free]).softmax(1).topk(2).values.float().T
            doubts = 1 - (first - second)
        count = _BATCH - len(at_random)
        useful = choose_images_to_label(
            features[free], features[known], doubts, free, count, at_random
        )
        known, fair = (
            torch.cat([known, free[[*at_random, *useful]]]),
            torch.cat([fair, free[at_random]]),
        )
        fitted = (dealt := replace(dealt, known=known)).fit(settings)
    yield "the guide", _accuracy(fitted, held_out(dealt.features))
    yield "scikit-learn on its labels", dealt.scikit_learn()
    others = torch.randperm(len(rows), generator=generator)[: len(known)]
    yield "random labels", replace(dealt, known=others).accuracy(settings)
    assert fitted
    left_out = left_out_predictions([dealt.pooled(settings)], {}, fitted.left_out_args)
    assert left_out
    is_right = (left_out.predicted_classes(fitted.threshold_offset) == left_out.labels).double()
    yield "left out: all labels", 100 * float(is_right.mean())
    yield "left out: random picks", 100 * float(is_right[torch.isin(left_out.indices, fair)].mean())


def _accuracy(fitted: Fitted | None, test: Labelled) -> float:
    assert fitted
    return 100 * float((fitted.head(test[0]).argmax(1) == test[1]).double().mean())


if __name__ == "__main__":
    auto_cli([suggested, private, unfamiliar, findings])
