"""A refit: a new head on a run's encoder, in a run folder of its own.

A run that adapted a pretrained encoder has two encoders: the frozen one that it began with, and the
adapted one. Every refit chooses the one whose head has the least cross-validated loss, and saves it
as `start.safetensors`. It passes over the other, and keeps that in `other_encoders/` for later
refits.

Under secure aggregation, each site has a ledger of the labels that have been in its sums. A run and
its refits share those ledgers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fedssl.callbacks.progress import headline
from fedssl.data import ImageData
from fedssl.data.sources.listing import class_key
from fedssl.data.stored_split import write_split
from fedssl.errors import UsageError
from fedssl.evaluation.feature_store import digest_of
from fedssl.evaluation.overlays import overlays
from fedssl.heads.census import Census
from fedssl.heads.changes import compare_results, describe_changes, write_changes
from fedssl.heads.doubts import write_doubts
from fedssl.heads.fitted import Fitted
from fedssl.heads.fitting import fit
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.left_out_predictions import LeftOutPredictions, left_out_predictions
from fedssl.heads.scoring import metrics_of, shown_scores
from fedssl.heads.simulation import MAX_SITE_ROWS, SimulatedSites
from fedssl.heads.site import TERMS
from fedssl.heads.site_report import HeadWithFeatures
from fedssl.models import Encoder, load_encoder
from fedssl.models.classifier import Classifier, load_classifier, save_classifier
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.reporting.verdict import verdict
from fedssl.run.building import configure
from fedssl.run.candidates import choose_candidate, simulated_loss
from fedssl.run.config import Config
from fedssl.run.describe import describe_data, describe_scores
from fedssl.run.earlier_model import paired_results, save_left_out
from fedssl.run.frozen import frozen_sites
from fedssl.run.parts import make_classifier, make_data
from fedssl.run.random_picks import fair_metrics
from fedssl.run.resolving import facts_for_comparing, resolve
from fedssl.runtime.files import read_json, write_json
from fedssl.runtime.progress import progress_bar
from fedssl.runtime.text import escape_what_cannot_be_shown
from fedssl.site.messages import unnest
from fedssl.storage import FORMAT_VERSION, RunFolder, RunRecord, code
from fedssl.storage.report_data import ReportData
from fedssl.storage.site_table import means_of, read_sites, summed, write_sites


class Earlier(NamedTuple):
    """`earlier.json`: what a refit was made from.

    Attributes:
        model: The path of the classifier that was refitted, if there was one.
        frozen: The `file_name_of` the frozen encoder that the first run began with, if any.
    """

    model: str | None = None
    frozen: str | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> "Earlier":
        return read_json(folder.earlier, FORMAT_VERSION, cls, "delete it")

    def write(self, folder: RunFolder) -> None:
        write_json(folder.earlier, self._asdict(), FORMAT_VERSION)


def refit(config: Config, folder: RunFolder, known_names: Sequence[str]) -> None:
    """Chooses the encoder, fits a head on it, and writes the whole run folder.

    Args:
        config: The settings, whose `candidates` are the folder's encoders, `folder.start` first.
        folder: The new run's folder. The caller has locked it, and put the encoders there.
        known_names: The earlier classifier's classes or findings, which keep their indices.
    """
    config.make("wandb").choose_mode()  # raises before any work if W&B cannot start
    names = _candidate_names(config, Earlier.read(folder).frozen)
    config = choose_candidate(config, configure, partial(_trial_loss, folder), True, names)
    if config.start != str(folder.start):
        passed_over = folder.other_encoders / file_name_of(load_encoder(folder.start))
        folder.start.replace(passed_over)
        Path(config["encoder"]).replace(folder.start)
        config = config.with_values({"encoder": str(folder.start)})
    data = make_data(config)
    if not (data.targets or data.classes[1:]):
        raise UsageError("the images have no labels of two classes: give --data.labels")
    if not config["data.classes"] and (classes := _known_names_first(known_names, data)):
        config = config.with_values({"data.classes": classes})
        data = make_data(config)
    _fit_and_write(config, folder, data)


def file_name_of(encoder: Encoder) -> str:
    """Returns the name under which a refit keeps an encoder that it may pass over."""
    return f"{digest_of(encoder)}.safetensors"


def is_refit(config: Config) -> bool:
    """Returns whether the run that is to be resumed is a refit."""
    if not config.resume:
        return False
    start = RunFolder(config.resume).start
    has_start = start.exists() and str(config.get("encoder")).endswith(start.name)
    return has_start and not config.classes["adapter"].trains


def resume_refit(config: Config) -> None:
    """Fits an unfinished refit again from the beginning, as a refit has no checkpoint."""
    folder = RunFolder(config.resume)
    with folder.claimed():
        if folder.summary.exists() and RunRecord(folder.path).summary["round"]:
            print(f"The refit in {folder.path} is done. For other labels, make a new one.")
            return
        config = replace(config, substitutes={}).with_values({"encoder": str(folder.start)})
        _fit_and_write(config, folder, make_data(config))


def frozen_name_in(folder: RunFolder) -> str | None:
    """Returns the `file_name_of` the pretrained encoder that this run or its source began with.

    It returns None for a run that began with random weights.
    """
    if folder.earlier.exists():
        return Earlier.read(folder).frozen
    return file_name_of(load_encoder(folder.start)) if folder.start.exists() else None


def _candidate_names(config: Config, frozen_name: str | None) -> list[str]:
    """Returns "frozen" or "adapted" for each of the encoders that the labels choose among."""
    others = [Path(candidate["encoder"]) for candidate in config["candidates"][1:]]
    is_frozen = [file_name_of(load_encoder(file)) == frozen_name for file in others]
    is_first_frozen = bool(frozen_name) and not any(is_frozen)
    return ["frozen" if each else "adapted" for each in [is_first_frozen, *is_frozen]]


def _trial_loss(folder: RunFolder, candidate: Config) -> float:
    """Returns the cross-validated loss of a head on one candidate encoder."""
    with _ledgers_lock(candidate, folder):
        return simulated_loss(candidate, Ledgers(folder.site_ledgers))


def _ledgers_lock(config: Config, folder: RunFolder) -> FileLock:
    """Returns a lock that makes refits take turns if they share the sites' ledgers."""
    place = folder.site_ledgers if config["secure_aggregation"] else folder.path
    return FileLock(place / ".fitting.lock")


def _known_names_first(known: Sequence[str], data: ImageData) -> list[str] | None:
    """Returns the known classes and then the data's new ones, or None to keep the data's order.

    That order is kept if the data has none of the known names, or if its names are columns.
    """
    names, known_keys = data.outputs[0], set(map(class_key, known))
    new = [name for name in names if class_key(name) not in known_keys]
    are_columns = bool(data.targets) and not data.columns[0].endswith(":findings")
    if are_columns or len(new) == len(names) or [*known, *new] == names:
        return None
    return [*known, *new]


def _fit_and_write(config: Config, folder: RunFolder, data: ImageData) -> None:
    """Fits the head and writes the folder. A refit that has a summary has all its files."""
    escape_what_cannot_be_shown()
    with _ledgers_lock(config, folder):
        sites = frozen_sites(config, data, Ledgers(folder.site_ledgers))
        _say("The encoder keeps its weights, and only the classifier's head is fitted.")
        _say(*describe_data(data, config["data.source"]))
        config = resolve(config, data, {"task": config.make("task")})
        write_split(data.split_keys, folder.path)
        folder.write_config(config.nested())
        folder.write_encoders({"global": sites.features.encoder})
        census = make_classifier(config).census_for(data, is_deployed=False)
        fitted = fit(sites.task, sites.answer, census)
    if not fitted:
        cause = census.why_no_head(folder.site_ledgers)
        folder.discard_refit()
        raise UsageError(f"there is no new classifier, because {cause}")
    _say(*census.remarks(folder.site_ledgers))
    metrics = _write_classifier(folder, sites, census, fitted)
    model = sites.task.module(sites.features.encoder, fitted)  # type: ignore[arg-type]
    if any(folder.other_encoders.glob("*.safetensors")):
        metrics["classifier/is_adapted"] = float(_has_adapted(folder))
    terms = unnest(TERMS, census.terms)
    if left_out := left_out_predictions(sites.sites, terms, fitted.left_out_args):
        save_left_out(left_out, sites, model, folder.path)
        tables, encoding = config["data.labels"] or [], config["data.encoding"]
        images = sites.sites[0].images
        fair = fair_metrics(left_out, fitted.threshold_offset, images, tables, encoding)
        metrics |= {f"classifier/{name}": value for name, value in fair.items()}
    changes = list(_compare_with_earlier(folder, model, sites, left_out))
    facts = {
        "data_fingerprint": data.fingerprint(),
        "wandb_mode": _log_metrics(metrics, config, folder),
        **facts_for_comparing(config),
        **code.keep_code(folder, code.sources_of([type(sites.task)]), 0),
    }
    folder.write_summary(facts | {"changes": changes})
    _say("", *changes, *_describe_results(folder), f"Run folder: {folder.path}")
    if config["report"]:
        from fedssl.reporting.page import write_report  # slow to import

        if isinstance(model, PatchClassifier):
            ReportData(overlays(model, sites.features), data.classes).write(folder.report_data)
        write_report(RunRecord(folder.path))
        _say(f"Report: {folder.report}")


def _log_metrics(metrics: dict[str, float], config: Config, folder: RunFolder) -> str:
    """Logs the metrics as round 1, to `metrics.csv` and to W&B. Returns W&B's mode."""
    folder.metrics.cut_back(-1)
    folder.metrics.append({"round": 1} | {name: float(f"{v:.7g}") for name, v in metrics.items()})
    tracking = config.make("wandb")
    with tracking.started(folder.path, config.values(), None) as tracked:
        tracked.log({"round": 1, **metrics})
        tracked.finish()
    return tracking.choose_mode()


def _write_classifier(
    folder: RunFolder, sites: SimulatedSites, census: Census, fitted: Fitted
) -> dict[str, float]:
    """Writes the classifier, its scores, the suspect labels and `sites.csv`, and returns metrics.

    Args:
        folder: The refit's folder.
        sites: The sites that the head was fitted at.
        census: What the sites' counts told of their labels before the fit.
        fitted: The head.
    """
    task, terms, features = sites.task, unnest(TERMS, census.terms), sites.features
    save_classifier(task.module(features.encoder, fitted), folder.classifier)  # type: ignore[arg-type]
    metrics = metrics_of(fitted, task) | census.metrics()
    metrics = {f"classifier/{name}": value for name, value in metrics.items()}
    if scores := shown_scores(fitted, task):
        scores.write(folder.scores)
    if (count := write_doubts(sites.sites, terms, fitted.left_out_args, folder.doubts)) is not None:
        _say(f"{count} labels are not what all the others suggest: {folder.doubts}")
    if sites.catalogue.assignment.is_natural:
        rows, names = [], sites.catalogue.data.site_names[:MAX_SITE_ROWS]
        with progress_bar("Scoring the sites", len(names), "sites") as bar:
            for member, name in enumerate(names):
                report = sites.report_for(member, features, terms)
                frozen = None if _has_adapted(folder) else fitted
                result = report.row(
                    HeadWithFeatures(features, fitted), features, frozen, lambda: features
                )
                rows.append(result.save(folder.path, name))
                bar.update()
        write_sites(rows, task.outputs.names, folder.site_table)
        metrics |= {f"sites/{name}": value for name, value in means_of(summed(rows)).items()}
    return metrics


def _has_adapted(folder: RunFolder) -> bool:
    """Returns whether the refit has passed over the frozen encoder."""
    frozen = Earlier.read(folder).frozen
    return bool(frozen and (folder.other_encoders / frozen).exists())


def _compare_with_earlier(
    folder: RunFolder, model: Classifier, sites: SimulatedSites, left_out: LeftOutPredictions | None
) -> Iterator[str]:
    """Writes `changes.csv`, and yields what got worse since the classifier that was refitted."""
    if not (named := Earlier.read(folder).model) or not (path := Path(named)).exists():
        return
    beside = path if path.is_dir() else path.parent
    paired = paired_results(load_classifier(path), beside, model, sites, left_out)
    if not (paired and (changes := compare_results(paired))):
        yield (
            "This classifier is not compared with the earlier one. That takes test images which "
            "it is known not to have trained on and which both read in the same way, with labels "
            "of whole images that both predict."
        )
        return
    write_changes(changes, folder.changes)
    yield from describe_changes(changes)
    yield f"Each site and class has a row in {folder.changes.name}."


def _describe_results(folder: RunFolder) -> Iterator[str]:
    latest = folder.metrics.latest
    yield from verdict(latest, read_sites(folder.site_table))
    yield from (f"  {label:<11}{value:>7}" for label, value in headline(latest).items())
    yield from describe_scores(folder)


def _say(*lines: str) -> None:
    for line in lines:
        print(line, flush=True)
