"""Holds a refit's classifier against that of the run which it was made from."""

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


def keep_left_out(
    left_out: LeftOutPredictions, sites: SimulatedSites, new: Classifier, folder: Path
) -> None:
    """Stores the left-out guesses, by which a later refit can judge this one on its own labels."""
    keys = sites.sites[0].images.keys(left_out.indices)
    guesses = left_out.predicted_classes(new.threshold_offset.cpu())
    save_sealed({"keys": keys, "guesses": guesses}, folder / LEFT_OUT_FILE)


def paired_results(
    old: Classifier,
    beside: Path,
    new: Classifier,
    sites: SimulatedSites,
    left_out: LeftOutPredictions | None,
) -> PairedResults | None:
    """Returns both classifiers' results on images whose labels neither was fitted on.

    Those are the test images, and where there are few, also the labels with their groups left out.
    It returns None if the two read images differently, or predict different kinds of thing, or
    anything but a label for each image, or if it cannot tell which images the old one has seen.

    Args:
        beside: The folder of the old classifier.
    """
    readings = [(c.encoder.image_size, c.encoder.reading, bool(c.numbers)) for c in (old, new)]
    if readings[0] != readings[1] or any(c.kind or c.sharpness is not None for c in (old, new)):
        return None
    catalogue, holding = sites.catalogue, sites.sites[0].images
    data, device = catalogue.data, new.encoder.mean.device
    of_old = catalogue.feature_reader(Features(old.encoder.to(device), data, is_kept=True))
    places = catalogue.indices("test", labelled_rows(data, "test"))
    stored = load_sealed(beside / LEFT_OUT_FILE) if (beside / LEFT_OUT_FILE).exists() else {}
    if stored:
        places = places[~torch.isin(holding.keys(places), stored["keys"])]
    elif _may_test_on_fitted(beside, data.split_keys):
        return None
    before, after = _answers(old, of_old(places)), _answers(new, holding.features(places))
    if left_out and len(places) < FEWEST_TO_VALIDATE and stored:
        # A gate keeps a label that was deleted since.
        left_out = LeftOutPredictions(
            *(own[holding.annotations[left_out.indices] >= 0] for own in left_out)
        )
        known = dict(zip(stored["keys"].tolist(), stored["guesses"].tolist(), strict=True))
        keys = holding.keys(left_out.indices).tolist()
        fresh = _answers(old, of_old(left_out.indices)).argmax(dim=1).tolist()
        guesses = torch.tensor([known.get(*each) for each in zip(keys, fresh, strict=True)])
        before = torch.cat([before, F.one_hot(guesses, len(old.classes))])
        own = left_out.predicted_classes(new.threshold_offset.cpu())
        after = torch.cat([after, F.one_hot(own, len(new.classes))])
        places = torch.cat([places, left_out.indices])
    numbers, truths = new.numbers or [False] * len(new.classes), holding.annotations[places]
    if not new.numbers:  # an image counts only for its own class
        truths = torch.where(F.one_hot(truths, len(numbers)).bool(), 1.0, torch.nan)
    answers = _in_order(before, old.classes, new.classes), after
    before, after = (_results(own, truths.double(), numbers) for own in answers)
    names, groups = _site_names(sites, places), holding.groups[places]
    return PairedResults(before, after, new.classes, numbers, names, groups)


def _may_test_on_fitted(beside: Path, keys: Keys) -> bool:
    """Returns whether an image that the old run trained on could be among the test images now.

    A split knows images by their paths. That takes a new test image, and an old one that is gone.
    """
    earlier = read_split(beside) or read_split(beside.parent if beside.name == "best" else beside)
    if not earlier:
        return True
    fitted = np.concatenate([earlier["train"], earlier["val"]])
    others = np.concatenate([own.ravel() for split, own in keys.items() if split != "test"])
    return not (np.isin(keys["test"], earlier["test"]).all() or np.isin(fitted, others).all())


@torch.no_grad()
def _answers(model: Classifier, features: Tensor) -> Tensor:
    """Returns 1 for the chosen class and for each finding that is called, and numbers as such."""
    device = model.encoder.mean.device
    found = model.to(device).predict_from_features(features.to(device))
    if not model.numbers:
        return F.one_hot(found.choices, len(model.classes)).cpu().double()
    return found.logits.cpu().where(torch.tensor(model.numbers), found.choices.cpu()).double()


def _in_order(answers: Tensor, names: Sequence[str], wanted: Sequence[str]) -> Tensor:
    """Returns the wanted columns, of which one that is missing is NaN."""
    known = {class_key(name): place for place, name in enumerate(names)}
    return F.pad(answers, (0, 1), value=torch.nan)[:, [known.get(class_key(n), -1) for n in wanted]]


def _results(answers: Tensor, truths: Tensor, numbers: Sequence[bool]) -> Tensor:
    errors = (answers - truths).abs()
    return errors.where(torch.tensor(numbers), 1 - errors)


def _site_names(sites: SimulatedSites, places: Tensor) -> list[str]:
    data = sites.catalogue.data
    splits = data.train, data.val, data.test
    owners = [np.full(len(own), -1) if own.sites is None else own.sites for own in splits]
    names = [*data.site_names, ""]
    return [names[owner] for owner in np.concatenate(owners)[places.numpy()]]
