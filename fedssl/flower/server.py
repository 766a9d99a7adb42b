"""The server's half: a `Run` whose federation is a `Coordinator`."""

import json
import shlex
from functools import partial
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedssl.baselines import Alone
from fedssl.callbacks import Measure
from fedssl.data import Natural
from fedssl.data.facts import DataFacts
from fedssl.data.levels import Levels
from fedssl.errors import UsageError
from fedssl.exchange.steps.secure_sum import MOST_SITES
from fedssl.federation import Federated
from fedssl.flower.coordinator import Coordinator
from fedssl.flower.link import Link
from fedssl.flower.roster import Roster
from fedssl.models.export import load_encoder
from fedssl.models.published import weights_file
from fedssl.options.layers import Layer, read_arguments, read_file
from fedssl.options.limits import SEEDS, Range, annotations
from fedssl.run.building import configure, make_parts, take_size_of_start
from fedssl.run.config import Config
from fedssl.run.run import Run
from fedssl.run.workspace import Workspace
from fedssl.runtime.seeding import seeded
from fedssl.runtime.text import listed
from fedssl.storage.migrations import OLD_READING, going_on

# The starts of the flags that a site is not sent: they are the server's, or its own to choose.
_NOT_SENT = (
    *("accelerator", "devices", "num_nodes", "rank_timeout", "callbacks", "wandb.", "privacy.seed"),
    "encoder_weights",
    *("data.source", "data.root", "data.download", "data.proxy", "data.encoding"),
)

app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    settings = context.run_config
    seconds = float(settings["timeout"]), float(settings.get("deadline", 0))
    link = Link(grid, *seconds, int(settings.get("at_once", 0)))
    rules = float(settings.get("quorum", 0)), bool(settings.get("join", True))
    if status := serve(shlex.split(str(settings["flags"])), link, int(settings["sites"]), *rules):
        raise RuntimeError(f"the run stopped with status {status}")


def serve(
    arguments: list[str], link: Link, sites: int, quorum: float = 0.0, join: bool = True
) -> int:
    """Wait for that many sites, and train with all that have come. Returns as `train` does."""
    Range(at_least=1).check("run-config sites", sites)
    Range(above=0).check("run-config timeout", link.timeout)
    Range(above=0, at_most=link.timeout).check("run-config deadline", link.deadline)
    Range(at_least=0).check("run-config at_once", link.at_once)
    Range(at_least=0, at_most=1).check("run-config quorum", quorum)
    config = deployable(read_arguments(arguments))
    workspace, precision = Workspace(config), config["precision"]
    SEEDS.check("seed", config["seed"])
    with seeded(config["seed"], "constructors"):
        parts, callbacks = make_parts(config), config.make_callbacks()
        roster = Roster.read(workspace.folder.sites) if workspace.options.resume else None
        print(f"Waiting for {sites} sites.", flush=True)
        link.wait_for(sites)
        print("They are connected, and now load their libraries and images.", flush=True)
        flags = partial(_flags_for_sites, config)
        set_range = partial(config.given.__setitem__, "data.range")
        if roster:  # a run that has no checkpoint yet evaluates before its first round
            link.greet()
            if OLD_READING in going_on(read_file(workspace.folder.config)):
                roster = roster.counted_again(link, partial(flags, roster.classes), set_range)
        roster = roster or Roster.call(link, sites, config["data.classes"], flags, set_range)
        options: dict[str, Any] = (
            parts | config.arguments("federation") | {"data": _facts(roster, config)}
        )
        options = {name: v for name, v in options.items() if name in annotations(Federated)}
        rules = float(config["data.keep"]), quorum, workspace.folder.sites if join else None
        federation = Coordinator(link, roster, flags(roster.classes), *rules, **options)
    if config["secure_aggregation"] and len(roster.names) > MOST_SITES:
        raise UsageError(f"--secure_aggregation takes {MOST_SITES} sites at most: start fewer")
    classifier = config.make("classifier")
    run = _Deployment(federation, measures=[classifier], callbacks=callbacks, config=config)
    config.given["precision"] = precision  # each site settles auto for its own device
    with run.folder.claimed():
        workspace.check_unused()
        roster.write(run.folder.sites)
    return run.train()


def deployable(layers: list[Layer]) -> Config:
    """The options of a deployment, or a refusal of those that Flower cannot carry."""
    config = configure([{"data.source": "sites", "partition": "Natural"}, *layers])
    _check_deployable(config)
    take_size_of_start(config)
    if not config["data.image_size"]:
        raise UsageError("the sites must agree on a size: set --data.image_size")
    return config


class _Deployment(Run):
    def how_to_resume(self) -> str:
        return f"flwr run again, with the flags --resume {shlex.quote(str(self.folder.path))}"


def _facts(roster: Roster, config: Config) -> DataFacts:
    levels = Levels.parse(config["data.channels"], config["data.range"], config["data.fit"])
    founders, size = roster.founders(), config["data.image_size"]
    known = founders.names, sum(founders.images), size, levels, config["data.label_fraction"]
    return DataFacts(roster.classes, *known, [f"They stay at the sites {listed(founders.names)}."])


def _flags_for_sites(config: Config, classes: list[str]) -> Layer:
    """A site gets the weights in each message, so it needs only their shapes."""
    values = config.values() | {"data.classes": classes}
    values |= {flag: False for flag in ("pretrained", "compile") if flag in values}
    if config.start:
        values["encoder"] = config.origin.architecture
        values |= {} if weights_file(config.start) else {"norm": load_encoder(config.start).norm}
    return {
        flag: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for flag, value in values.items()
        if not flag.startswith(_NOT_SENT)
    }


def _check_deployable(config: Config) -> None:
    algorithm = config.classes["algorithm"]
    measures = [type(c).__name__ for c in config.make_callbacks() if isinstance(c, Measure)]
    public = config["data.public_source"] or config["data.public_fraction"]
    refusals = [
        (algorithm.needs_public_images, "algorithm", "every site would need the public images"),
        (issubclass(algorithm, Alone), "algorithm", "its models never leave the sites"),
        (public, "data.public_*", "every site would need the public images"),
        (config["centralized"], "centralized", "it pools the images"),
        (config.classes["partition"] is not Natural, "partition", "each site is one client"),
        (config["data.labels_by"] == "client", "data.labels_by", "it needs all sites' labels"),
        (config["devices"] not in (None, 1), "devices", "the server is one process"),
        (measures, f"callbacks {', '.join(measures)}", "the server has no images to measure on"),
    ]
    for applies, flag, reason in refusals:
        if applies:
            named = f"--{flag} {config.values().get(flag, '')}".strip()
            raise UsageError(f"Flower cannot carry {named}, as {reason}: drop it, or simulate")
