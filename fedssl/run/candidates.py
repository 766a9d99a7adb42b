"""`--candidates`: the labels choose what a run starts from."""

import json
import math
from collections.abc import Callable

from fedssl.classifier.census import Census, WouldIsolate
from fedssl.classifier.panel import Panel
from fedssl.classifier.site_half import SiteHalf
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features
from fedssl.exchange.series import SiteLeft
from fedssl.federation import Federated
from fedssl.options.layers import Layer
from fedssl.reporting.tables import render
from fedssl.run.config import Config
from fedssl.run.settings import classifier_of
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seeded

# Only the labelled images are read, and nothing trains.
_FOR_A_TRIAL = {"adapter": "Frozen", "data.unlabelled": "2", "classifier.self_training": "0"}
_FOR_A_TRIAL |= {"classifier.steps": "0", "data.keep": "1", "participation": "1"}
# A trial sees a candidate before it adapts, which takes up to about a third off its loss on
# classes. On findings and numbers it took off next to nothing.
_AFTER_ADAPTING = 2 / 3
CHANGED_SITES = "a site came or went while --candidates were tried: start the run again"


def chosen(
    config: Config,
    configure: Callable[[list[Layer]], Config],
    make: Callable[[Config], Federated],
    census: Census | None = None,
) -> Config:
    """The config of the candidate whose labels, each left out in turn, have the least loss.

    Args:
        make: Gives a config's federation, wherever its sites are.
        census: That of the run, if a server sees the trials' sums and the run's alike.
    """
    if not config["candidates"]:
        return config
    layers: dict[str, list[Layer]] = {}
    for candidate in open_candidates(config):
        own = layers_with(config, candidate)
        values = configure(own).values()
        layers.setdefault(" ".join(f"--{flag} {values[flag]}" for flag in candidate), own)
    first = next(iter(layers.values()))
    if len(layers) == 1 or config.is_changed("privacy") or config["classifier.epsilon"]:
        return configure(first)  # the choice would be outside the budget
    losses, factors = {}, {}
    for name, own in layers.items():
        with seeded(config["seed"], "constructors"):
            run = make(trial := configure([*own, _FOR_A_TRIAL]))
            losses[name] = loss = _loss(trial, run, census)
        adapts = configure(own).classes["adapter"].trains and not run.data.targets
        factors[name] = _AFTER_ADAPTING if adapts else 1
        if math.isnan(loss):
            print("There are no labels to choose among --candidates by, so the first is taken.")
            return configure(first)
    hoped = {name: loss * factors[name] for name, loss in losses.items()}
    ranking = sorted(layers, key=hoped.__getitem__)
    table = [["candidate", "left-out loss", "expected after training"]]
    table += [[name, f"{losses[name]:.3f}", f"{hoped[name]:.3f}"] for name in ranking]
    table = [row[: 1 + len(set(factors.values()))] for row in table]
    if config.make("hardware").is_first_rank():
        print(f"The labels choose the first of these:\n{render(table)}", flush=True)
    return configure(layers[ranking[0]])


def open_candidates(config: Config) -> list[dict[str, object]]:
    """Without what later layers or the typed flags have settled."""
    if not config["candidates"]:
        return []
    later = config.layers[min(_place(config) + 1, len(config.layers) - 1) :]
    settled = {flag for layer in later for flag in layer}
    return [{f: v for f, v in own.items() if f not in settled} for own in config["candidates"]]


def layers_with(config: Config, candidate: dict[str, object]) -> list[Layer]:
    own = {flag: v if isinstance(v, str) else json.dumps(v) for flag, v in candidate.items()}
    own["candidates"], after = "null", _place(config) + 1
    if after == len(config.layers):  # the last layer must remain the one that was typed
        return [*config.layers[:-1], config.layers[-1] | own]
    return [*config.layers[:after], own, *config.layers[after:]]


def _place(config: Config) -> int:
    return max(k for k, layer in enumerate(config.layers) if "candidates" in layer)


def _loss(config: Config, run: Federated, census: Census | None) -> float:
    classifier = classifier_of(config)
    if not classifier.applies_to(run):
        return math.nan
    run.to(config.make("hardware").device_type).prepare(Ranks(device=run.device), 1)
    run.open_sites()
    features = Features(run.method.encoder, run.data, is_kept=True)  # type: ignore[arg-type]
    half = SiteHalf(run, features, classifier.choices(run), is_tested=False)  # type: ignore[arg-type]
    try:
        fitted = Panel(census or Census()).fit(half, Progress(0, 1), is_whole=False)
    except (SiteLeft, WouldIsolate) as error:
        raise UsageError(CHANGED_SITES) from error
    return fitted.loss if fitted else math.nan
