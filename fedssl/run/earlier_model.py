"""Scores a refit's classifier and the one that it replaces on the same images.

Neither may have been fitted on the labels that it is scored on. So the images are the test images
and, where those are few, the labelled images with their own group left out of the fit. For that,
each refit saves its left-out predictions for the next.

A refit is a new head on a run's encoder. A group is the images of one patient or slide, and an
image's key is a number that identifies it across runs.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.sources.listing import class_key
from fedssl.data.stored_split import Keys, read_split
from fedssl.evaluation.features import Features, labelled_rows
from fedssl.heads.changes import PairedResults
from fedssl.heads.left_out_predictions import LeftOutPredictions
from fedssl.heads.simulation import SimulatedSites
from fedssl.models.classifier import Classifier
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE

LEFT_OUT_FILE = "left_out.safetensors"


def save_left_out(
    left_out: LeftOutPredictions, sites: SimulatedSites, classifier: Classifier, folder: Path
) -> None:
    """Saves each labelled image's left-out class under the image's key, for a later refit."""
    keys = sites.sites[0].images.keys(left_out.indices)
    classes = left_out.predicted_classes(classifier.threshold_offset.cpu())
    save_sealed({"keys": keys, "guesses": classes}, folder / LEFT_OUT_FILE)


def paired_results(
    old: Classifier,
    old_folder: Path,
    new: Classifier,
    sites: SimulatedSites,
    left_out: LeftOutPredictions | None,
) -> PairedResults | None:
    """Returns both classifiers' results on images whose labels neither was fitted on.

    Args:
        old: The earlier classifier.
        old_folder: The folder that holds it.
        new: The refit's classifier.
        sites: The sites that the new one was fitted at.
        left_out: The new one's left-out predictions, if it has any.

    Returns:
        None if the two cannot be compared, or if it is unknown which images the old one has seen.
    """
    if not _are_comparable(old, new):
        return None
    catalogue, images = sites.catalogue, sites.sites[0].images
    data, device = catalogue.data, new.encoder.mean.device
    old_features = catalogue.feature_reader(Features(old.encoder.to(device), data, is_kept=True))
    indices = catalogue.indices("test", labelled_rows(data, "test"))
    old_left_out = _read_left_out(old_folder)
    if old_left_out:
        was_fitted = torch.isin(images.keys(indices), torch.tensor(list(old_left_out)))
        indices = indices[~was_fitted]
    elif _may_test_on_fitted(old_folder, data.split_keys):
        return None
    before = _predictions(old, old_features(indices))
    after = _predictions(new, images.features(indices))
    if left_out and old_left_out and len(indices) < FEWEST_TO_VALIDATE:
        has_label = images.annotations[left_out.indices] >= 0  # a gate keeps a deleted label
        left_out = LeftOutPredictions(*(column[has_label] for column in left_out))
        # The old classifier's plain prediction is fair for an image that it was not fitted on.
        plain = _predictions(old, old_features(left_out.indices)).argmax(dim=1).tolist()
        keys = images.keys(left_out.indices).tolist()
        old_classes = torch.tensor(
            [old_left_out.get(*each) for each in zip(keys, plain, strict=True)]
        )
        new_classes = left_out.predicted_classes(new.threshold_offset.cpu())
        before = torch.cat([before, F.one_hot(old_classes, len(old.classes))])
        after = torch.cat([after, F.one_hot(new_classes, len(new.classes))])
        indices = torch.cat([indices, left_out.indices])
    is_number, truths = new.numbers or [False] * len(new.classes), images.annotations[indices]
    if not new.numbers:  # an image counts only for its own class
        truths = torch.where(F.one_hot(truths, len(is_number)).bool(), 1.0, torch.nan)
    before = _reorder_columns(before, old.classes, new.classes)
    return PairedResults(
        _score(before, truths.double(), is_number),
        _score(after, truths.double(), is_number),
        new.classes,
        is_number,
        _site_names(sites, indices),
        images.groups[indices],
    )


def _are_comparable(old: Classifier, new: Classifier) -> bool:
    """Returns whether both read images alike, and give the same kind of label for each image."""
    inputs = [(c.encoder.image_size, c.encoder.reading, bool(c.numbers)) for c in (old, new)]
    label_whole_images = not any(c.kind or c.sharpness is not None for c in (old, new))
    return inputs[0] == inputs[1] and label_whole_images


def _read_left_out(folder: Path) -> dict[int, int]:
    """Returns what `save_left_out` saved as a class for each image's key; empty without a file."""
    if not (folder / LEFT_OUT_FILE).exists():
        return {}
    stored = load_sealed(folder / LEFT_OUT_FILE)
    return dict(zip(stored["keys"].tolist(), stored["guesses"].tolist(), strict=True))


def _may_test_on_fitted(old_folder: Path, keys: Keys) -> bool:
    """Returns whether an image that the old run trained on could be among the test images now.

    `keys` has the keys of the images in each of the new run's splits. They follow from the paths,
    so a renamed image looks like a new one. A leak is therefore possible only if there is both a
    new test image, and an old training image that is gone.
    """
    old_run = old_folder.parent if old_folder.name == "best" else old_folder
    if not (old_keys := read_split(old_folder) or read_split(old_run)):
        return True
    fitted = np.concatenate([old_keys["train"], old_keys["val"]])
    outside_test = np.concatenate([own.ravel() for split, own in keys.items() if split != "test"])
    has_new_test_image = not np.isin(keys["test"], old_keys["test"]).all()
    return has_new_test_image and not np.isin(fitted, outside_test).all()


@torch.no_grad()
def _predictions(model: Classifier, features: Tensor) -> Tensor:
    """Returns N x outputs: 1 for a chosen class or present finding, else 0, or a number's value."""
    device = model.encoder.mean.device
    prediction = model.to(device).predict_from_features(features.to(device))
    if not model.numbers:
        return F.one_hot(prediction.choices, len(model.classes)).cpu().double()
    is_number = torch.tensor(model.numbers)
    return prediction.logits.cpu().where(is_number, prediction.choices.cpu()).double()


def _reorder_columns(table: Tensor, names: Sequence[str], wanted: Sequence[str]) -> Tensor:
    """Returns the table's columns in the wanted order. One that the table lacks is NaN."""
    index_of = {class_key(name): index for index, name in enumerate(names)}
    with_nan_last = F.pad(table, (0, 1), value=torch.nan)
    return with_nan_last[:, [index_of.get(class_key(name), -1) for name in wanted]]


def _score(predictions: Tensor, truths: Tensor, is_number: Sequence[bool]) -> Tensor:
    """Returns the absolute error in a number's column, and in the others 1 if right, 0 if not."""
    errors = (predictions - truths).abs()
    return errors.where(torch.tensor(is_number), 1 - errors)


def _site_names(sites: SimulatedSites, indices: Tensor) -> list[str]:
    """Returns the name of each image's site, or "" for an image that has none."""
    data = sites.catalogue.data
    splits = data.train, data.val, data.test
    owners = [np.full(len(own), -1) if own.sites is None else own.sites for own in splits]
    names = [*data.site_names, ""]
    return [names[owner] for owner in np.concatenate(owners)[indices.numpy()]]
