"""A refit: a new head on a run's encoder, in a run folder of its own."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from filelock import FileLock

from fedssl.callbacks.progress import headline
from fedssl.data import ImageData
from fedssl.data.sources.listing import class_key
from fedssl.data.stored_split import write_split
from fedssl.errors import UsageError
from fedssl.evaluation.features import digest_of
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
from fedssl.reporting.tables import render
from fedssl.reporting.verdict import verdict
from fedssl.run.building import configure
from fedssl.run.candidates import Trial, chosen, simulated_loss
from fedssl.run.config import Config
from fedssl.run.describe import describe_data
from fedssl.run.earlier_model import keep_left_out, paired_results
from fedssl.run.frozen import frozen_sites, make_data
from fedssl.run.random_picks import fair_metrics
from fedssl.run.settings import classifier_of, provenance, settle_data
from fedssl.runtime.files import read_json
from fedssl.runtime.progress import progress_bar
from fedssl.runtime.text import escape_what_cannot_be_shown
from fedssl.site.messages import unnest
from fedssl.storage import FORMAT_VERSION, RunFolder, RunRecord, code
from fedssl.storage.report_data import ReportData
from fedssl.storage.scores import Scores
from fedssl.storage.site_table import means_of, read_sites, sites_in_words, summed, write_sites


def refit(config: Config, folder: RunFolder, known: Sequence[str]) -> None:
    """Fits and writes everything. The caller has claimed the folder, and put its start there.

    Args:
        known: The earlier classifier's classes or findings, which keep their numbers.
    """
    config.make("wandb").choose_mode()  # or a refusal, before any work
    frozen = _earlier(folder).get("frozen")
    files = [Path(own["encoder"]) for own in config["candidates"]]
    names = ["frozen" if file_name_of(load_encoder(f)) == frozen else "adapted" for f in files[1:]]
    names.insert(0, "frozen" if frozen and "frozen" not in names else "adapted")
    config = chosen(config, configure, partial(_loss, folder), True, names)
    if config.start != str(folder.start):
        passed_over = folder.other_encoders / file_name_of(load_encoder(folder.start))
        folder.start.replace(passed_over)
        Path(config["encoder"]).replace(folder.start)
        config = _from_own_start(config, folder)
    data = make_data(config)
    if not (data.targets or data.classes[1:]):
        raise UsageError("the images have no labels of two classes: give --data.labels")
    if not config["data.classes"] and (classes := _appended(known, data)):
        config.given["data.classes"] = classes
        data = make_data(config)
    _fit_and_write(config, folder, data)


def file_name_of(encoder: Encoder) -> str:
    """Returns the name under which a refit keeps an encoder that it may pass over."""
    return f"{digest_of(encoder)}.safetensors"


def is_refit(config: Config) -> bool:
    """Returns whether the run that is to be resumed is a refit."""
    if not (resume := config.make("run").resume):
        return False
    start = RunFolder(resume).start
    has_start = start.exists() and str(config.values().get("encoder")).endswith(start.name)
    return has_start and not config.classes["adapter"].trains


def resume_refit(config: Config) -> None:
    """A refit has no middle to go on from. Its features are kept, so it starts again."""
    folder = RunFolder(config.make("run").resume)
    with folder.claimed():
        if folder.summary.exists() and RunRecord(folder.path).summary["round"]:
            print(f"The refit in {folder.path} is done. For other labels, make a new one.")
            return
        config.stand_ins = {}
        _fit_and_write(config, folder, make_data(_from_own_start(config, folder)))


def frozen_name_in(folder: RunFolder) -> str | None:
    """Returns the `file_name_of` the frozen encoder behind this run, if there is one."""
    if folder.earlier.exists():
        return _earlier(folder).get("frozen")
    return file_name_of(load_encoder(folder.start)) if folder.start.exists() else None


def _earlier(folder: RunFolder) -> dict:
    """Returns the `model` that was refitted, and the name of the `frozen` encoder behind it."""
    return read_json(folder.earlier, FORMAT_VERSION, dict, "delete it")


def _from_own_start(config: Config, folder: RunFolder) -> Config:
    config.given["encoder"] = str(folder.start)
    return config


def _loss(folder: RunFolder, trial: Config) -> Trial:
    with _ledgers_locked(trial, folder):
        return simulated_loss(trial, Ledgers(folder.site_ledgers))


def _ledgers_locked(config: Config, folder: RunFolder) -> FileLock:
    """Refits of one run share their sites' ledgers, and so take turns."""
    place = folder.site_ledgers if config["secure_aggregation"] else folder.path
    return FileLock(place / ".fitting.lock")


def _appended(known: Sequence[str], data: ImageData) -> list[str] | None:
    """Returns the known names and then the new ones, unless that is the data's order already."""
    has_own_names = not data.targets or data.columns[0].endswith(":findings")
    names, old = data.outputs[0], set(map(class_key, known))
    new = [name for name in names if class_key(name) not in old]
    is_related = len(new) < len(names)
    return [*known, *new] if has_own_names and is_related and [*known, *new] != names else None


def _fit_and_write(config: Config, folder: RunFolder, data: ImageData) -> None:
    """The summary comes last, so that a refit that has one has all its files."""
    escape_what_cannot_be_shown()
    with _ledgers_locked(config, folder):
        sites = frozen_sites(_from_own_start(config, folder), data, Ledgers(folder.site_ledgers))
        _say("The encoder keeps its weights, and only the classifier's head is fitted.")
        _say(*describe_data(data, config["data.source"]))
        settle_data(config, data)
        write_split(data.split_keys, folder.path)
        folder.write_config(config.nested())
        folder.write_encoders({"global": sites.features.encoder})
        census = classifier_of(config).census_for(data, is_deployed=False)
        fitted = fit(sites.task, sites.answer, census)
    if not fitted:
        cause = census.why_no_head(folder.site_ledgers)
        folder.discard_refit()
        raise UsageError(f"there is no new classifier, because {cause}")
    _say(*census.remarks(folder.site_ledgers))
    row: dict[str, float] = {"round": 1, **_write_classifier(folder, sites, census, fitted)}
    model = sites.task.module(sites.features.encoder, fitted)  # type: ignore[arg-type]
    if any(folder.other_encoders.glob("*.safetensors")):
        row["classifier/is_adapted"] = float(_has_adapted(folder))
    if left_out := left_out_predictions(
        sites.sites, unnest(TERMS, census.terms), fitted.left_out_args
    ):
        keep_left_out(left_out, sites, model, folder.path)
        tables = config["data.labels"] or [], config["data.encoding"]
        fair = fair_metrics(left_out, fitted.threshold_offset, sites.sites[0].images, *tables)
        row |= {f"classifier/{name}": value for name, value in fair.items()}
    changes = list(_compared_with_earlier(folder, model, sites, left_out))
    folder.metrics.cut_back(-1)
    folder.metrics.append({name: float(f"{v:.7g}") for name, v in row.items()} | {"round": 1})
    tracking = config.make("wandb")
    with tracking.started(folder.path, config.values(), None) as tracked:
        tracked.log(row)
        tracked.finish()
    facts = {"data_fingerprint": data.fingerprint(), "wandb_mode": tracking.choose_mode()}
    facts |= provenance(config) | code.keep_code(folder, code.sources_of([type(sites.task)]), 0)
    folder.write_summary(facts | {"changes": changes})
    _say("", *changes, *_results(folder), f"Run folder: {folder.path}")
    if config["report"]:
        from fedssl.reporting.page import write_report  # slow to import

        if isinstance(model, PatchClassifier):
            ReportData(overlays(model, sites.features), data.classes).write(folder.report_data)
        write_report(RunRecord(folder.path))
        _say(f"Report: {folder.report}")


def _write_classifier(
    folder: RunFolder, sites: SimulatedSites, census: Census, fitted: Fitted
) -> dict[str, float]:
    """Writes it with its scores, its doubts and the sites' rows, and returns its metrics."""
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
    frozen = _earlier(folder).get("frozen")
    return bool(frozen and (folder.other_encoders / frozen).exists())


def _compared_with_earlier(
    folder: RunFolder, model: Classifier, sites: SimulatedSites, left_out: LeftOutPredictions | None
) -> Iterator[str]:
    """Writes `changes.csv`, and yields what got worse since the classifier that was refitted."""
    if not (named := _earlier(folder).get("model")) or not (path := Path(named)).exists():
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


def _results(folder: RunFolder) -> Iterator[str]:
    latest, sites = folder.metrics.latest, read_sites(folder.site_table)
    yield from verdict(latest, sites)
    yield from (f"  {label:<11}{value:>7}" for label, value in headline(latest).items())
    if scores := Scores.read(folder.scores):
        yield f"The classifier on {scores.of}:\n{render(scores.table())}"
    if table := sites_in_words(sites):
        yield f"Test scores at each site, with 95% intervals:\n{render(table)}"


def _say(*lines: str) -> None:
    for line in lines:
        print(line, flush=True)
