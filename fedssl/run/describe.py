"""The lines that a run prints about itself, before it trains and after."""

from collections.abc import Iterator, Sequence

from fedssl.callbacks.classifiers import can_classify
from fedssl.callbacks.progress import headline
from fedssl.data import UNLABELLED, ImageData
from fedssl.data.facts import DataFacts
from fedssl.data.partitions.skew import describe_skew
from fedssl.federation import Federated, Federation, Median, Pooled
from fedssl.methods import Method
from fedssl.models.adapters import Full
from fedssl.options.sizes import shape_text, size_text
from fedssl.reporting.symptoms import symptoms
from fedssl.reporting.tables import render
from fedssl.reporting.verdict import about_best, verdict
from fedssl.run.config import Config
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunFolder
from fedssl.storage.scores import Scores
from fedssl.storage.site_table import read_sites, sites_in_words

_MOST_READINGS = 50


def describe_start(
    model: Federated | Method,
    experiment: Federated | Pooled,
    config: Config,
    device_type: str,
    remarks: Sequence[str],
) -> Iterator[str]:
    """Yields what the run trains, on which data, with which clients and under what privacy.

    Args:
        model: The federation, or the method that trains on pooled data.
        experiment: The federation, or the pooled data.
        config: The run's resolved settings.
        device_type: cpu, cuda or mps.
        remarks: Lines on flags that were dropped or do nothing.
    """
    method = model.method if isinstance(model, Federated) else model
    yield (
        f"{config['method']} with {method.architecture} on {device_type} "
        f"({config['precision']}); {_describe_clients(experiment, config)}"
    )
    if method.origin.is_trained or not isinstance(method.adapter, Full):
        yield _describe_adapter(method, config)
    yield from map(printable, remarks)
    data = experiment.data
    yield from describe_data(data, config["data.source"])
    if isinstance(experiment, Federation):
        labels = experiment.data.train.labels.numpy()
        yield describe_skew(experiment.partition, experiment.assignment, labels)
    if isinstance(experiment, Federation | Pooled) and experiment.data.keep < 1:
        kept = sum(map(len, experiment.assignment.members))
        yield f"The clients keep {kept} training images, chosen by {experiment.data.keep_by}."
    if budget := config["image_budget"]:
        yield f"The budget of {budget:,} images comes to {config['rounds']} rounds."
    yield from _describe_labels(experiment, config)
    if isinstance(experiment, Federated):
        yield from _describe_faults(experiment)
        yield from _describe_privacy(experiment, config["rounds"])
    if epsilon := config["classifier.epsilon"]:
        yield (
            f"The classifier is fitted once, at the end, with epsilon {epsilon:g} at delta "
            f"{config['classifier.delta']:g} for each image, or each group of them."
        )


def describe_lost_rows(folder: RunFolder, done: int) -> Iterator[str]:
    """Yields a warning if `metrics.csv` lacks some of the rounds that a resumed run has done."""
    if lost := sorted(set(range(done + 1)) - {row["round"] for row in folder.metrics.read()}):
        yield (
            f"Warning: {folder.metrics.path} lacks {len(lost)} of its rows, from round "
            f"{lost[0]} to {lost[-1]}. Training is not affected, but the curves have a gap."
        )


def describe_results(
    folder: RunFolder, done: int | None, rounds: int, seconds: float
) -> Iterator[str]:
    """Yields the lines that end a run: a summary in words, metrics, scores and any warnings.

    Args:
        folder: The run's folder.
        done: The last round that was saved.
        rounds: The number of rounds that were planned.
        seconds: How long this launch took.
    """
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
    yield from describe_scores(folder)
    yield from about_best(folder.read_choice(), done)
    yield from symptoms(rows)


def describe_scores(folder: RunFolder) -> Iterator[str]:
    """Yields the tables of the classifier's scores by class and by site, if the run has them."""
    if scores := Scores.read(folder.scores):
        yield f"The classifier on {scores.of}:\n{render(scores.table())}"
    if sites := read_sites(folder.site_table):
        yield f"Test scores at each site, with 95% intervals:\n{render(sites_in_words(sites))}"


def describe_data(data: DataFacts, source: str) -> Iterator[str]:
    """Yields the number and size of the images, what is predicted, and the reader's notes."""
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
    examples = f"images of {size_text(data.image_size)} pixels{bands}"
    if not data.has_pictures:
        examples = f"arrays of {shape_text(data.spec().shape)}"
    yield f"{counts} {examples}; {kinds}"
    yield from map(printable, data.readings[:_MOST_READINGS])
    if rest := data.readings[_MOST_READINGS:]:
        yield f"{len(rest)} more targets are not shown."
    yield from map(printable, data.notes)


def _describe_adapter(method: Method, config: Config) -> str:
    """Returns which weights the encoder starts from, and how much of it trains."""
    part = "the encoder"
    if hasattr(method, "encoder"):  # pooled training builds it later
        parameters = list(method.encoder.parameters())
        total = sum(parameter.numel() for parameter in parameters)
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        part = f"{trained:,} of the encoder's {total:,} values"
    start = "first" if method.origin.is_own else "random"
    if method.origin.is_trained:
        start = "trained"
    if not method.adapter.trains:
        return f"The encoder keeps its {start} weights, and only the classifier's head is fitted."
    warmup = ""
    if method.head_warmup:
        warmup = f", after {method.head_warmup} round(s) of the heads alone"
    return (
        f"From {start} weights, {config['adapter']} trains {part} with "
        f"{method.optimizer_name} at {method.lr:g}{warmup}."
    )


def _describe_clients(experiment: Federated | Pooled, config: Config) -> str:
    if isinstance(experiment, Pooled):
        return f"pooled, {experiment.images_per_epoch or 'all'} images a round, {config['server']}"
    algorithm = "" if config["algorithm"] == "Average" else f"{config['algorithm']}, "
    return (
        f"{experiment.clients_per_round} of {len(experiment.clients)} "
        f"{config['partition']} clients a round, {algorithm}{config['server']}"
    )


def _describe_labels(experiment: Federated | Pooled, config: Config) -> Iterator[str]:
    """Yields which labels training sees, and why the probe and kNN may have nothing to score."""
    if not isinstance(experiment, Federation | Pooled):
        yield "The held-out images stay at the sites too, so there is no probe or kNN."
        return
    data = experiment.data
    if data.label_fraction:
        visible = int((experiment.visible_labels != UNLABELLED).sum())
        pool = "all labels, hidden ones too" if config["probe.hidden_labels"] else "those alone"
        cap = ""
        if limit := config["probe.labels"]:
            cap = f", {limit:.1%} of them at most" if limit <= 1 else f", {limit} at most"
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


def _describe_faults(federation: Federated) -> Iterator[str]:
    """Yields which clients simulate faults, and warns of stragglers or trimming without effect."""
    for faults in federation.faults:
        ids = listed([str(client) for client in sorted(faults.clients)], 10)
        share = f"{len(faults.clients)} of {len(federation.clients)}"
        yield f"Faulty clients, with {faults.fault} updates: {share} ({ids})"
    has_stragglers = isinstance(federation, Federation) and federation.stragglers.chance
    if has_stragglers and max(map(len, federation.batch_sizes())) < 2:
        yield (
            "Warning: --stragglers does nothing, as no client takes two steps in a round: "
            "raise --local_epochs, or give --local_steps."
        )
    algorithm, cohort = federation.algorithm, federation.clients_per_round
    if isinstance(algorithm, Median) and not algorithm.cut(cohort):
        yield (
            f"Warning: of a round's {cohort} updates, {type(algorithm).__name__} leaves out none, "
            "so it is the plain mean."
        )


def _describe_privacy(federation: Federated, rounds: int) -> Iterator[str]:
    if account := federation.account:
        yield (
            f"Privacy for each client: noise multiplier {account.noise_multiplier(rounds):.3g}, "
            f"so epsilon {account.epsilon(rounds, rounds):.3g} at delta {account.privacy.delta:g} "
            f"after {rounds} rounds."
        )
        if not federation.is_deployed:
            yield "A simulation also logs exact metrics, which a deployment's sites never send."
        if federation.data.classes[1:]:
            yield "A classifier is outside that budget, and made only with --classifier.epsilon."
        if federation.is_deployed and federation.privacy != account.privacy:
            yield "--privacy.seed does nothing here, as each site draws its own noise."
        if account.privacy.seed is not None:
            yield "--privacy.seed is stored with the run, which voids the guarantee."
