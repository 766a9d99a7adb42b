"""The server's half: `fedssl train`, with a `Coordinator` in place of the `Federation`."""

import json
import shlex
import time
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from lightning.pytorch import Callback

from fedssl.baselines import Alone
from fedssl.callbacks import Measure
from fedssl.cli.experiment import Experiment
from fedssl.cli.run import Run
from fedssl.cli.train import configure
from fedssl.config.flags import Config
from fedssl.data import Natural
from fedssl.errors import UsageError, check_range
from fedssl.federation import Federation
from fedssl.flower.coordinator import Coordinator
from fedssl.flower.link import Link
from fedssl.flower.roster import RemoteData, Roster
from fedssl.models.export import load_encoder
from fedssl.options.layers import Layer, read_arguments
from fedssl.quiet import quiet_lightning

# The starts of the flags that a site is not sent: they are the server's, or its own to choose.
_NOT_SENT = (
    *("accelerator", "devices", "num_nodes", "callbacks", "wandb.", "privacy.seed"),
    *("data.source", "data.root", "data.download", "data.proxy"),
)

app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    settings = context.run_config
    link = Link(grid, float(settings["timeout"]))
    if status := serve(shlex.split(str(settings["flags"])), link, int(settings["sites"])):
        raise RuntimeError(f"the run stopped with status {status}")


def serve(arguments: list[str], link: Link, sites: int) -> int:
    """Wait for that many sites, and train with all that have come. Returns as `train` does."""
    check_range("run-config sites", sites, at_least=1)
    check_range("run-config timeout", link.timeout, above=0)
    started, beneath = time.monotonic(), {"data.source": "sites", "partition": "Natural"}
    config = configure([beneath, *read_arguments(arguments)])
    _check_deployable(config)
    with quiet_lightning():
        run = _DeployedRun(config, started)
        return run.train(_Deployment(run, link, sites))


class _DeployedRun(Run):
    def how_to_resume(self) -> str:
        return f"flwr run again, with the flags --resume {shlex.quote(str(self.folder.path))}"


class _Deployment(Experiment):
    def __init__(self, run: Run, link: Link, sites: int) -> None:
        self.link, self.sites = link, sites
        precision = run.config["precision"]
        super().__init__(run.config, run.options, run.hardware.device_type, run.folder)
        self.config.given["precision"] = precision  # each site settles auto for its own device

    def make_measures(self) -> list[Callback]:
        return []

    def make_federation(self, parts: dict[str, Any]) -> Federation:
        config, path = self.config, self.folder.sites
        if not config["data.image_size"]:
            raise UsageError("the sites must agree on a size: set --data.image_size")
        roster = Roster.read(path) if self.options.resume else None
        print(f"Waiting for {self.sites} sites.", flush=True)
        self.link.wait_for(self.sites)
        roster = roster or Roster.call(self.link, self.sites, config["data.classes"], self._flags)
        sizes = (config[f"data.{name}"] for name in ("image_size", "label_fraction", "keep"))
        parts |= config.arguments("federation") | {"data": RemoteData(roster, *sizes)}
        federation = Coordinator(self.link, roster, self._flags(roster.classes), **parts)
        with self.folder.claimed():
            if not self.options.resume:
                self.folder.check_unused()
                roster.write(path)
        return federation

    def _flags(self, classes: list[str]) -> Layer:
        """A site gets the weights in each message, so it needs only their shapes."""
        values = self.config.values() | {"data.classes": classes}
        values |= {flag: False for flag in ("pretrained", "compile") if flag in values}
        if self.config.start:
            start = load_encoder(self.config.start)
            values |= {"encoder": start.architecture, "norm": start.norm}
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
        (config["precision"].startswith("16"), "precision", "a site does not keep its loss scale"),
        (config["devices"] not in (None, 1), "devices", "the server is one process"),
        (measures, f"callbacks {', '.join(measures)}", "the server has no images to measure on"),
    ]
    for applies, flag, reason in refusals:
        if applies:
            named = f"--{flag} {config.values().get(flag, '')}".strip()
            raise UsageError(f"Flower cannot carry {named}, as {reason}: drop it, or simulate")
