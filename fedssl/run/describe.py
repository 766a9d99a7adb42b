"""What a run says about itself, before it trains and after."""

from collections.abc import Iterator

from fedssl.callbacks.classifiers import can_classify
from fedssl.callbacks.progress import headline
from fedssl.data import UNLABELLED, ImageData
from fedssl.data.facts import DataFacts
from fedssl.data.partitions.skew import describe_skew
from fedssl.federation import Federated, Federation, Median, Pooled
from fedssl.methods import Method
from fedssl.models.adapters import Full
from fedssl.reporting.symptoms import symptoms
from fedssl.reporting.tables import render
from fedssl.reporting.verdict import about_best, verdict
from fedssl.run.config import Config
from fedssl.run.workspace import Workspace
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunFolder
from fedssl.storage.scores import Scores
from fedssl.storage.site_table import read_sites, sites_in_words

_MOST_READINGS = 50


def start(
    model: Federated | Method,
    experiment: Federated | Pooled,
    config: Config,
    workspace: Workspace,
) -> Iterator[str]:
    method = model.method if isinstance(model, Federated) else model
    yield (
        f"{config['method']} with {method.architecture} on {workspace.hardware.device_type} "
        f"({config['precision']}); {_who(experiment, config)}"
    )
    if method.origin.is_trained or not isinstance(method.adapter, Full):
        yield _adapting(method, config)
    if not workspace.options.resume:
        yield from map(printable, [*config.dropped(), *config.remarks])
    data = experiment.data
    yield from describe_data(data, config["data.source"])
    if isinstance(experiment, Federation):
        labels = experiment.data.train.labels.numpy()
        yield describe_skew(experiment.partition, experiment.assignment, labels)
    if isinstance(experiment, Federation | Pooled) and experiment.data.keep < 1:
        kept = sum(map(len, experiment.assignment.members))
        yield f"The clients keep {kept} training images, chosen by {experiment.data.keep_by}."
    if budget := workspace.options.image_budget:
        yield f"The budget of {budget:,} images comes to {workspace.options.rounds} rounds."
    yield from _labels(experiment, config)
    if isinstance(experiment, Federated):
        yield from _faults(experiment)
        yield from _privacy(experiment, workspace.options.rounds)
    if epsilon := config["classifier.epsilon"]:
        yield (
            f"The classifier is fitted once, at the end, with epsilon {epsilon:g} at delta "
            f"{config['classifier.delta']:g} for each image, or each group of them."
        )
    if model.global_step and not workspace.folder.checkpoint.exists():
        yield "Warning: this model was trained before, so round 0 is not its untrained state."


def lost_rows(folder: RunFolder, done: int | None) -> Iterator[str]:
    if done is not None:
        lost = sorted(set(range(done + 1)) - {row["round"] for row in folder.metrics.read()})
        if lost:
            yield (
                f"Warning: {folder.metrics.path} lacks {len(lost)} of its rows, from round "
                f"{lost[0]} to {lost[-1]}. Training is not affected, but the curves have a gap."
            )


def results(folder: RunFolder, done: int | None, rounds: int, seconds: float) -> Iterator[str]:
    """Each headline metric's first and last value, and what went wrong."""
    table, rows = folder.metrics, folder.metrics.read()
    sites = read_sites(folder.site_table)
    yield ""
    yield from verdict(table.latest, sites)
    yield f"{done} of {rounds} rounds done in {seconds:.0f} s."
    if table.first["round"]:
        yield f"  The first values are from round {table.first['round']} or later."
    first = headline(table.first)
    for label, latest in headline(table.latest).items():
        yield f"  {label:<11}{first[label]:>7} -> {latest}"
    if dropped := sum(row.get("train/dropped", 0) for row in rows):
        yield f"  Updates that were dropped as not finite: {dropped:.0f}"
    if (evaluated := table.latest_round.get("rank/effective", done)) != done:
        yield f"  The last evaluation was at round {evaluated}."
    if scores := Scores.read(folder.scores):
        yield f"The classifier on {scores.of}:\n{render(scores.table())}"
    if sites:
        yield f"Test scores at each site, with 95% intervals:\n{render(sites_in_words(sites))}"
    yield from about_best(folder.read_choice(), done)
    yield from symptoms(rows)


def describe_data(data: DataFacts, source: str) -> Iterator[str]:
    names = listed(data.classes) or "no labels"
    bands = {1: " in one band", 3: ""}.get(data.levels.count, f" in {data.levels.count} bands")
    counts = f"The sites: {data.images or 'untold'} training"
    if isinstance(data, ImageData):
        public = f"{len(data.public)} public, " if len(data.public) else ""
        counts = (
            f"{printable(source)}: {data.images} training, {public}{len(data.val)} validation "
            f"and {len(data.test)} test"
        )
    kinds = f"{len(data.classes)} classes ({names})"
    if data.targets:
        each = [f"{name} as a number" if is_number else name for name, is_number in data.targets]
        kinds = f"{len(each)} targets ({listed(each, 10)})"
    yield f"{counts} images of {data.image_size} pixels{bands}; {kinds}"
    yield from map(printable, data.readings[:_MOST_READINGS])
    if rest := data.readings[_MOST_READINGS:]:
        yield f"{len(rest)} more targets are not shown."
    yield from map(printable, data.notes)


def _adapting(method: Method, config: Config) -> str:
    part = "the encoder"
    if hasattr(method, "encoder"):  # pooled training builds it later
        sizes = [(w.numel(), w.numel() * w.requires_grad) for w in method.encoder.parameters()]
        every, trained = map(sum, zip(*sizes, strict=True))
        part = f"{trained:,} of the encoder's {every:,} values"
    start = "trained" if method.origin.is_trained else "first" if method.origin.is_own else "random"
    if not method.adapter.trains:
        return f"The encoder keeps its {start} weights, and only the classifier's head is fitted."
    held = f", after {method.head_warmup} round(s) of the heads alone" * bool(method.head_warmup)
    return (
        f"From {start} weights, {config['adapter']} trains {part} with "
        f"{method.optimizer_name} at {method.lr:g}{held}."
    )


def _who(experiment: Federated | Pooled, config: Config) -> str:
    if isinstance(experiment, Pooled):
        return f"pooled, {experiment.images_per_epoch or 'all'} images a round, {config['server']}"
    algorithm = "" if config["algorithm"] == "Average" else f"{config['algorithm']}, "
    return (
        f"{experiment.clients_per_round} of {len(experiment.clients)} "
        f"{config['partition']} clients a round, {algorithm}{config['server']}"
    )


def _labels(experiment: Federated | Pooled, config: Config) -> Iterator[str]:
    if not isinstance(experiment, Federation | Pooled):
        yield "The held-out images stay at the sites too, so there is no probe or kNN."
        return
    data = experiment.data
    if data.label_fraction:
        visible = int((experiment.visible_labels != UNLABELLED).sum())
        pool = "all labels, hidden ones too" if config["probe.hidden_labels"] else "those alone"
        most = config["probe.labels"]
        cap = f", {f'{most:.1%} of them' if most <= 1 else most} at most" if most else ""
        yield (
            f"Training sees {visible} labels, and adds the label losses. "
            f"The probe and kNN use {pool}{cap}."
        )
    if not can_classify(data):
        yield "The probe and kNN are off, as they need labels of two classes or more."
    elif not len(data.val) + len(data.test):
        yield "No held-out images are here, so the probe and kNN score nothing."
    elif not data.test.has_labels:
        yield "The test images have no labels, so only validation images are scored."


def _faults(federation: Federated) -> Iterator[str]:
    for faults in federation.faults:
        ids = listed([str(client) for client in sorted(faults.clients)], 10)
        share = f"{len(faults.clients)} of {len(federation.clients)}"
        yield f"Faulty clients, with {faults.fault} updates: {share} ({ids})"
    algorithm, cohort = federation.algorithm, federation.clients_per_round
    if isinstance(algorithm, Median) and not algorithm.cut(cohort):
        yield (
            f"Warning: of a round's {cohort} updates, {type(algorithm).__name__} leaves out none, "
            "so it is the plain mean."
        )


def _privacy(federation: Federated, rounds: int) -> Iterator[str]:
    if private := federation.account:
        yield (
            f"Privacy for each client: noise multiplier {private.noise_multiplier(rounds):.3g}, "
            f"so epsilon {private.epsilon(rounds, rounds):.3g} at delta {private.privacy.delta:g} "
            f"after {rounds} rounds."
        )
        if not federation.is_deployed:
            yield "A simulation also logs exact metrics, which a deployment's sites never send."
        if federation.data.classes[1:]:
            yield "A classifier is outside that budget, and made only with --classifier.epsilon."
        if federation.is_deployed and federation.privacy != private.privacy:
            yield "--privacy.seed does nothing here, as each site draws its own noise."
        if private.privacy.seed is not None:
            yield "--privacy.seed is stored with the run, which voids the guarantee."
