"""`--candidates`: chooses among several sets of flags, such as encoders or image sizes.

Each candidate is tried with its encoder frozen. A head is fitted on its features, and the one whose
head has the least left-out loss is taken for the run. That is the loss of cross-validation that
leaves out one group of images, such as a patient, at a time.
"""

import math
from collections.abc import Callable, Sequence

from fedssl.heads.fitting import fit
from fedssl.heads.gate.ledger import Ledgers
from fedssl.options.layers import Implied, Layer, as_layer
from fedssl.reporting.tables import render
from fedssl.run.config import Config
from fedssl.run.frozen import frozen_sites
from fedssl.run.parts import make_classifier, make_data
from fedssl.runtime.seeding import seeded

Configure = Callable[[list[Layer]], Config]

# Nothing trains in a trial, and every client takes part with all its images.
_FOR_A_TRIAL = {
    "adapter": "Frozen",
    "classifier.steps": "0",
    "data.keep": "1",
    "participation": "1",
}
# Unless the candidate has a spectral map to learn, only the labelled images are read.
_ON_LABELS_ALONE = {"data.unlabelled": "2", "classifier.self_training": "0"}


def choose_candidate(
    config: Config,
    configure: Configure,
    loss_of: Callable[[Config], float],
    is_first_rank: bool,
    names: Sequence[str] = (),
) -> Config:
    """Returns the config of the candidate with the least left-out loss, and prints the ranking.

    Args:
        config: The run's settings. Without candidates it is returned as it is.
        configure: The function that made the config from its layers.
        loss_of: Returns a frozen candidate's left-out loss, or NaN if there are no labels.
        is_first_rank: Whether this is the process that prints.
        names: What to call each candidate; by default its flags.
    """
    candidates = candidate_configs(config, configure)
    first = next(iter(candidates.values()), config)
    is_private = config.is_changed("privacy") or config["classifier.epsilon"]
    if len(candidates) < 2 or is_private:  # the choice would be outside the privacy budget
        return first
    losses = {}
    for number, (flags, candidate) in enumerate(candidates.items(), start=1):
        if is_first_rank:
            print(f"Trying candidate {number} of {len(candidates)}.", flush=True)
        trial = _FOR_A_TRIAL | ({} if candidate["classifier.spectral"] else _ON_LABELS_ALONE)
        with seeded(config["seed"], "constructors"):
            losses[flags] = loss_of(configure([*candidate.layers, Implied(trial)]))
        if math.isnan(losses[flags]):
            print("There are no labels to choose among --candidates by, so the first is taken.")
            return first
    shown = dict(zip(candidates, names or candidates, strict=False))
    ranking = sorted(candidates, key=losses.__getitem__)
    table = [["candidate", "left-out loss"]]
    table += [[shown[flags], f"{losses[flags]:.3f}"] for flags in ranking]
    if is_first_rank:
        print(f"The labels choose the first of these:\n{render(table)}", flush=True)
    return candidates[ranking[0]]


def simulated_loss(config: Config, ledgers: Ledgers | None = None) -> float:
    """Returns a candidate's left-out loss on images that are on this machine; NaN without labels.

    Args:
        config: The candidate's settings.
        ledgers: Under secure aggregation, each site's record of the labels that were in past sums.
    """
    data, classifier = make_data(config), make_classifier(config)
    if not classifier.can_fit(data):
        return math.nan
    sites = frozen_sites(config, data, ledgers or Ledgers())
    census = classifier.census_for(data, is_deployed=False)
    fitted = fit(sites.task, sites.answer, census, is_whole=False)
    return fitted.loss if fitted else math.nan


def candidate_configs(config: Config, configure: Configure) -> dict[str, Config]:
    """Returns the config of each distinct candidate, under its flags as they would be typed."""
    configs: dict[str, Config] = {}
    for candidate in open_candidates(config):
        own = configure(_layers_with(config, candidate))
        configs.setdefault(" ".join(f"--{flag} {own[flag]}" for flag in candidate), own)
    return configs


def open_candidates(config: Config) -> list[dict[str, object]]:
    """Returns each candidate's flags, without those that a later file or the command line sets."""
    if not config["candidates"]:
        return []
    first_later = min(_defining_layer(config) + 1, len(config.layers) - 1)
    settled = {flag for layer in config.layers[first_later:] for flag in layer}
    return [{f: v for f, v in own.items() if f not in settled} for own in config["candidates"]]


def _layers_with(config: Config, candidate: dict[str, object]) -> list[Layer]:
    """Returns the config's layers with a candidate's flags in place of `candidates`."""
    own, position = as_layer(candidate) | {"candidates": "null"}, _defining_layer(config) + 1
    if position == len(config.layers):  # the last layer must remain the one that was typed
        return [*config.layers[:-1], config.layers[-1] | own]
    return [*config.layers[:position], Implied(own), *config.layers[position:]]


def _defining_layer(config: Config) -> int:
    """Returns the index of the last layer that sets `candidates`."""
    return max(index for index, layer in enumerate(config.layers) if "candidates" in layer)
