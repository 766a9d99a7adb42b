"""Simulated sites with a frozen encoder, on which a head can be fitted straight from flags.

A refit and the trial of a candidate use them. They need no method, federation or Trainer.
"""

import numpy as np

from fedssl.data import Assignment, ImageData
from fedssl.evaluation.features import Features
from fedssl.exchange.steps.secure_sum import fewest_in_sum
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.simulation import SimulatedSites
from fedssl.models import Encoder
from fedssl.models.encoders import check_size
from fedssl.run.config import Config
from fedssl.run.hardware import device_of
from fedssl.run.parts import make_classifier
from fedssl.runtime.seeding import seeded


def frozen_sites(config: Config, data: ImageData, ledgers: Ledgers) -> SimulatedSites:
    """Returns simulated sites that compute the sums for a head, with the flags' first encoder.

    Which client holds a label makes no difference to the head, so all images are at one site,
    unless the data has real sites.

    Args:
        config: The settings of the encoder, the classifier and secure aggregation.
        data: The images and their labels.
        ledgers: Under secure aggregation, each site's record of the labels that were in past sums.
    """
    classifier, is_masked = make_classifier(config), config["secure_aggregation"]
    encoder = _first_encoder(config, data)
    task = classifier.task_for(data, is_masked, encoder)
    assignment = Assignment([np.arange(len(data.train))])
    if config["partition"] == "Natural":
        assignment = config.make("partition")(data.train, config["seed"])
    visible_labels = data.visible_labels(assignment.members, config["seed"])
    catalogue = classifier.catalogue(data, assignment, visible_labels)
    features = Features(encoder, data, is_kept=True)
    fewest_sites = None
    if is_masked:
        fewest_sites = fewest_in_sum(len(assignment.members), config["secure_threshold"])
    return SimulatedSites(task, catalogue, features, fewest_sites, ledgers)


def _first_encoder(config: Config, data: ImageData) -> Encoder:
    """Returns the encoder that a method with these flags would start from, on its device."""
    spec, norm = data.spec(), config.get("norm", "group")
    with seeded(config["seed"], "weights"):
        encoder = config.origin.encoder(norm, spec.image_size, spec.channels, spec.reading)
    check_size(encoder.architecture, spec.image_size)
    return encoder.to(device_of(config.make("hardware"))).eval()
