"""What `fedssl.cli` offered before there was a `fedssl.Run`, in terms of it."""

from typing import Any

from lightning.pytorch import Callback

from fedssl.callbacks.report_samples import ReportSamples
from fedssl.federation import Federation
from fedssl.run import describe as describing
from fedssl.run.building import make_run
from fedssl.run.config import Config
from fedssl.run.options import RunOptions
from fedssl.run.place import Place
from fedssl.run.settings import usual_measures
from fedssl.storage import RunFolder


class Experiment:
    def __init__(
        self, config: Config, options: RunOptions, device_type: str, folder: RunFolder
    ) -> None:
        config.given["out"] = str(folder.path)
        self.config, self.options, self.folder = config, options, folder
        self.device_type, self.run = device_type, make_run(config)
        self.module, self.pooled, self.callbacks = (
            self.run.model,
            self.run.pooled,
            self.run.callbacks,
        )
        self.federation, self.data = self.run.experiment, self.run.experiment.data
        self.identity, self.seeds = self.run.identity, self.run.seeds

    def make_federation(self, parts: dict[str, Any]) -> Federation:
        data = self.config.make("data")
        return self.config.make("federation", data=data, client_folder=self.folder.clients, **parts)

    def make_measures(self) -> list[Callback]:
        samples = [ReportSamples(self.folder.exhibits)] * self.options.report
        return [*usual_measures(self.config), *samples]


class Run(Place):
    def __init__(self, config: Config, started: float) -> None:
        super().__init__(config)
        self.config, self.started = config, started

    def train(self, experiment: Experiment) -> int:
        experiment.run.started = self.started
        return experiment.run.train()


def describe(experiment: Experiment) -> str:
    run = experiment.run
    return "\n".join(describing.start(run.model, run.experiment, run.config, run.place))


def may_change(flag: str) -> bool:
    return Config([]).may_change(flag)
