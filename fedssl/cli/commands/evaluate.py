"""`fedssl evaluate`: scores finished encoders, each beside an untrained one of its architecture.

Each kind of evaluation is a `Protocol`. Its results, the figures, are numbers by the names of their
metrics. They are stored in the run's folder, so a second call with the same settings only prints
them, and `fedssl compare` can show them.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch

from fedssl.callbacks.classifiers import NEIGHBOURS, can_classify
from fedssl.cli.commands.base import write_output
from fedssl.cli.commands.inputs import ModelCommand, StoredModel, labelled_features, move_to_device
from fedssl.cli.protocols import FewLabels, Figures, Personalised, Probing, Protocol, Tuned
from fedssl.cli.uploading import tracking_for, upload
from fedssl.data import Assignment, ImageData
from fedssl.data.sources.listing import class_key
from fedssl.data.transforms import views_for
from fedssl.errors import UsageError
from fedssl.evaluation.confusion import as_table, by_class
from fedssl.evaluation.features import Features
from fedssl.evaluation.finetuning import FineTuning
from fedssl.evaluation.risk import probe_error
from fedssl.heads.census import Census
from fedssl.heads.fitting import fit
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.simulation import SimulatedSites
from fedssl.heads.site_images import Catalogue
from fedssl.heads.tasks import Classes
from fedssl.models import Encoder, load_encoder
from fedssl.models.classifier import Classifier, load_classifier
from fedssl.options.layers import Layer
from fedssl.options.limits import Count, PositiveShare, Range
from fedssl.options.marks import Needs
from fedssl.reporting.tables import render
from fedssl.run.config import Config
from fedssl.run.describe import describe_data
from fedssl.run.finished import clients_of, untrained_like
from fedssl.run.tracking import Tracking
from fedssl.runtime.files import CLASSIFIER_FILE, ENCODER_FILE
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunFolder, RunRecord
from fedssl.storage.evaluations import Evaluation, read_evaluations, store_evaluation
from fedssl.storage.record import runs_under

# The smallest share of an image that a view keeps in fine-tuning.
_SMALLEST_CROP = 0.6
# With the probe's, these flags are the run's own unless they are given.
_AS_IN_THE_RUN = ("data.", "knn.", "rank.", "views.flip")


@dataclass
class Evaluate(ModelCommand):
    """Score finished encoders beside untrained ones, on their own data or another set.

    Args:
        shots: The labels per class in each few-shot probe. Each score is the mean of five draws.
        labels: Shares or counts of the labels, such as 1%,10%. Each gets a probe, and with
            --finetune is fine-tuned on, in place of all the labels.
        supervised: A Supervised run of the same architecture on all labels. Its training error
            is the approximation term when the probe's error is split up, and is otherwise 0.
        out: A JSON file for the figures.
        finetune: Also train the whole encoder on the labels, for this many epochs.
        finetune_lr: The peak learning rate of that training.
        personalised: Also score each client's own encoder and head, on its own mix of images.
        clients: The most clients that --personalised scores.
        prefix: Goes before the names of the stored metrics. By default, for data other than the
            run's own, that data's name.
    """

    paths = "RUN..."
    shares = (*_AS_IN_THE_RUN, "probe.labels", "probe.l2", "wandb.", "accelerator")

    shots: tuple[int, ...] = (1, 10, 100)
    labels: list[str | float] | None = None
    supervised: str | None = None
    out: str | None = None
    finetune: Annotated[int, Range(at_least=0, at_most=10_000)] = 0
    finetune_lr: Annotated[PositiveShare[float], Needs("finetune")] = 1e-3
    personalised: bool = False
    clients: Annotated[Count[int], Needs("personalised")] = 100
    prefix: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        for shots in self.shots:
            Range(at_least=1).check("shots", shots)
        self._amounts = list(dict.fromkeys(map(_parse_amount, self.labels or ())))
        names = dict.fromkeys(name for path in paths for name in _encoders_in(path))
        # A mistake shows before the first evaluation, not after many.
        configs = {source: self._config(source, layers) for source in map(StoredModel, names)}
        trackings = {s: tracking_for(run, layers) for s in configs if (run := _run_of(s))}
        self._data: dict[str, ImageData] = {}
        self._untrained: dict[str, Figures] = {}
        self._stored: dict[str, None] = {}
        results: dict[str, dict[str, Any]] = {}
        for source, config in configs.items():
            if len(names) > 1:
                print(f"{printable(source.name)}:")
            results[source.name] = dict(self._evaluate(source, config, trackings.get(source)))
            if len(names) == 1:
                results[source.name]["by_class"] = _score_by_class(
                    source, config, self._load(config)
                )
        self.result = results[paths[0]] if list(names) == paths[:1] else results
        if self.out:
            write_output(
                Path(self.out).expanduser(), json.dumps(self.result, indent=2).encode() + b"\n"
            )
        if headline := [metric for metric in self._stored if metric.endswith("/accuracy")]:
            print(f"Stored for fedssl compare --metric: {printable(listed(headline, 8))} and more.")

    def _config(self, source: StoredModel, layers: list[Layer]) -> Config:
        """Returns the settings of the data to score on, and refuses what cannot be scored."""
        config = source.data_config(load_encoder(source.path), layers, (*_AS_IN_THE_RUN, "probe."))
        if config["data.masks"] or config["data.good"]:
            raise UsageError(
                f"{source.name} is for masks or defects, and its scores are in its report: to "
                "probe its encoder, give a --data.source with classes"
            )
        if self.personalised and not (
            _run_of(source) and source.was_trained_on(config["data.source"])
        ):
            raise UsageError(
                f"--personalised needs the clients of a run, on its own data: give the folder of "
                f"{source.name}, and no --data.source"
            )
        return config

    def _evaluate(self, source: StoredModel, config: Config, tracking: Tracking | None) -> Figures:
        """Prints and returns one encoder's figures under each protocol, reusing stored ones."""
        encoder, run = move_to_device(load_encoder(source.path), config), _run_of(source)
        seed, done = (run.config["seed"], run.summary["round"]) if run else (0, 0)
        images = config["data.source"]
        other = "" if source.was_trained_on(images) else Path(images).resolve().stem
        # Figures on another set are stored under that set's name.
        data_prefix = f"{self.prefix or other}/".lstrip("/")
        figures: Figures = {}
        for protocol in self._protocols(source, config, seed):
            prefix = data_prefix + protocol.prefix
            name, settings = prefix + protocol.name, protocol.settings()
            stored = read_evaluations(run.folder.evaluations) if run else {}
            # Earlier evaluations of this name are stored with a number after it.
            alike = (each for key, each in stored.items() if name in (key, key.rpartition(" ")[0]))
            evaluation = next((e for e in alike if (e.round, e.settings) == (done, settings)), None)
            if not evaluation:
                trained = _add_prefix(protocol.score(encoder), prefix)
                untrained = self._score_untrained(protocol, encoder, seed, config)
                evaluation = Evaluation(done, settings, trained, _add_prefix(untrained, prefix))
            if evaluation != stored.get(name):
                self._store(run, name, evaluation)
            trained = _remove_prefix(evaluation.trained, prefix)
            untrained = _remove_prefix(evaluation.untrained, prefix)
            print(*protocol.describe(trained, untrained), sep="\n", flush=True)
            figures |= _add_prefix(trained, protocol.prefix)
            figures |= _add_prefix(untrained, f"untrained/{protocol.prefix}")
        if run and tracking:
            upload(_add_prefix(figures, data_prefix), run, tracking)
        return figures

    def _protocols(self, source: StoredModel, config: Config, seed: int) -> Iterator[Protocol]:
        """Yields the evaluations that the flags ask for."""
        probe, data = config.make("probe"), self._load(config)
        print(*describe_data(data, config["data.source"]), sep="\n")
        source.warn_of_seen_images(config["data.source"], data)
        shared, least_error, tuning = (data, probe.labels, probe.l2), None, None
        if self.supervised:
            reference = move_to_device(load_encoder(self.supervised), config)
            fitted = labelled_features(reference, data, "train", probe.labels)
            least_error = probe_error(fitted, fitted, len(data.classes), probe.l2)
        clients = clients_of(RunRecord(source.model_folder), data) if self.personalised else None
        yield Probing(
            *shared, config["knn.k"] or NEIGHBOURS, self.shots, least_error, config["rank.images"]
        )
        if self.finetune:
            views = replace(config.make("views"), crop_min=_SMALLEST_CROP, jitter=0.0, grey=0.0)
            if not data.has_pictures:  # no augmentation suits all arrays
                views = views_for(torch.clone, data)
            tuning = FineTuning(self.finetune, self.finetune_lr, views, seed)
        yield from (FewLabels(data, amount, probe.l2, tuning) for amount in self._amounts)
        if tuning and not self._amounts:
            yield Tuned(*shared, tuning)
        if clients:
            yield Personalised(*shared, *clients, self.clients, tuning)

    def _load(self, config: Config) -> ImageData:
        """Returns the data. It keeps the last one, so that runs on the same data read it once."""
        if (key := str(config.arguments("data"))) not in self._data:
            self._data = {key: config.make("data")}
        if not can_classify(data := self._data[key]) or not data.test.has_labels:
            raise UsageError(
                f"--data.source {config['data.source']} needs labelled training and test images "
                "of two classes or more: give one that has them"
            )
        return data

    def _score_untrained(
        self, protocol: Protocol, encoder: Encoder, seed: int, config: Config
    ) -> Figures:
        """Returns the figures of this architecture with random weights, cached across runs."""
        key = str([protocol.identity(), encoder, encoder.image_size, encoder.scaling, seed])
        if key not in self._untrained:
            untrained = move_to_device(untrained_like(encoder, seed), config)
            self._untrained[key] = protocol.score_untrained(untrained)
        return self._untrained[key]

    def _store(self, run: RunRecord | None, name: str, evaluation: Evaluation) -> None:
        """Adds an evaluation to the run's folder, and notes its metrics for the closing line."""
        if run is None:
            return
        try:
            store_evaluation(run.folder.evaluations, name, evaluation)
        except OSError as error:
            print(f"Cannot write {run.folder.evaluations} ({error.strerror}), so it is not stored.")
        else:
            self._stored |= dict.fromkeys(m for m in evaluation.trained if m not in run.summary)


def _score_by_class(source: StoredModel, config: Config, data: ImageData) -> dict[str, Any]:
    """Prints and returns a classifier's scores for each class.

    That is the run's classifier if it knows all these classes, and else one that is fitted here.
    """
    file, model = source.path / CLASSIFIER_FILE, None
    if file.is_file():
        model, whose = load_classifier(file), "The run's classifier"
        known = {class_key(name): index for index, name in enumerate(model.classes)}
        class_indices = [known.get(class_key(name), -1) for name in data.classes]
    if model is None or -1 in class_indices:
        encoder, class_indices = (
            move_to_device(load_encoder(source.path), config),
            [*range(len(data.classes))],
        )
        model = _fit_classifier(encoder, data, config["probe.labels"])
        whose = "A classifier fitted on these labels"
    logits, labels = labelled_features(model.to(config.make("hardware").device_type), data, "test")
    guesses = (logits + model.threshold_offset).argmax(dim=1).cpu()
    labels = torch.tensor(class_indices)[labels.cpu()]  # as the classifier numbers its classes
    scores = by_class(guesses, labels, model.classes)
    print(f"{whose} is right on {(guesses == labels).double().mean():.1%} of the test images:")
    print(render(list(as_table(scores))))
    return scores


def _fit_classifier(encoder: Encoder, data: ImageData, limit: float | None) -> Classifier:
    """Returns a classifier with a ridge head on up to `limit` of the training labels."""
    task = Classes().bind(Outputs.of(data), Settings(steps=0, min_classes=1))
    catalogue = Catalogue(data, Assignment([np.arange(len(data.train))]), limit=limit)
    sites = SimulatedSites(task, catalogue, Features(encoder, data))
    fitted = fit(task, sites.answer, Census(may_fit_val=False), is_whole=False)
    assert fitted is not None
    return task.module(encoder, fitted)


def _parse_amount(given: str | float) -> float:
    """Returns an entry of `--labels` as a count or a share: "10%" is 0.1."""
    text = str(given).strip()
    try:
        amount = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise UsageError(f"--labels cannot be {text!r}: give shares or counts, as 1%,500") from None
    Range(above=0, at_most=1 if text.endswith("%") else None).check("labels", amount)
    return round(amount, 12)


def _encoders_in(path: str) -> list[str]:
    """Returns the path itself, or each run in it if it is a folder of runs."""
    folder = Path(path).expanduser()
    is_one = not folder.is_dir() or (folder / ENCODER_FILE).exists()
    return [path] if is_one else list(map(str, runs_under(path)))


def _run_of(source: StoredModel) -> RunRecord | None:
    """Returns the run, if the model is a run's folder or that run's own encoder."""
    folder = RunFolder(source.model_folder if source.path.name == ENCODER_FILE else source.path)
    return RunRecord(folder.path) if folder.summary.is_file() else None


def _add_prefix(figures: Figures, prefix: str) -> Figures:
    return {prefix + name: value for name, value in figures.items()}


def _remove_prefix(figures: Figures, prefix: str) -> Figures:
    return {name.removeprefix(prefix): value for name, value in figures.items()}
