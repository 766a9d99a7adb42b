"""The server's side of a deployment: it waits for the sites, and trains with a `Coordinator`."""

import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedssl.callbacks.head_fitter import HeadFitter, at_real_sites
from fedssl.errors import UsageError
from fedssl.exchange.series import SiteLeft
from fedssl.flower.coordinator import Coordinator
from fedssl.flower.deployable import deployable, facts_of, options_of, terms_of
from fedssl.flower.grid_socket import RemoteGrid
from fedssl.flower.link import EverySiteFailed, Link, Rules
from fedssl.flower.opened import Opened
from fedssl.flower.roster import Roster
from fedssl.flower.terms import Terms
from fedssl.options.layers import read_arguments, read_file
from fedssl.options.sections import filled
from fedssl.run.building import check_flags
from fedssl.run.candidates import choose_candidate
from fedssl.run.config import Config
from fedssl.run.parts import make_classifier, make_parts
from fedssl.run.run import Run
from fedssl.run.workspace import Workspace
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seeded
from fedssl.storage import RunFolder
from fedssl.storage.ledger import Spent
from fedssl.storage.migrations.resuming import StoredOptions

_CHANGED_SITES = "a site came or went while --candidates were tried: start the run again"

# For Flower's stock SuperLink. A kit's server calls `serve_at_hub` instead.
app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    rules = filled(Rules, context.run_config, "the run config")
    if status := serve(shlex.split(rules.flags), Link(grid, rules), "flwr run with the flags"):
        raise RuntimeError(f"the run stopped with status {status}")


def serve_at_hub(folder: Path, arguments: Sequence[str], rules: Rules, command: str) -> int:
    """Runs `serve` through the SuperLink that listens in the server's folder."""
    grid = RemoteGrid(folder, rules.timeout if rules.retry else 0)
    return serve(arguments, Link(grid, rules), command)


def starting_or_resuming(arguments: Sequence[str]) -> Sequence[str]:
    """Returns the flags, or those that resume the run if their --out already holds one."""
    out = next(
        (layer["out"] for layer in reversed(read_arguments(arguments)) if "out" in layer), ""
    )
    if not (out and RunFolder(out).config.exists()):
        return arguments
    print(f"Going on with the run in {out}. To start another, move that folder away.", flush=True)
    return ["--resume", out]


def serve(arguments: Sequence[str], link: Link, command: str = "./run.sh") -> int:
    """Waits for the sites, trains with all that have come, and returns the exit status.

    Args:
        arguments: The flags, as for `fedssl train`.
        link: Reaches the sites.
        command: What the user must run to resume, before the flags.
    """
    config, rules = deployable(read_arguments(arguments)), link.rules
    workspace = Workspace(config)
    folder, callbacks = workspace.folder, config.make_callbacks()
    check_flags(config, deployable)  # or a refusal, before any waiting
    roster = Roster.read(folder.sites) if workspace.is_resuming else None
    with folder.claimed():  # before it ends a run that is under way
        link.begin()
    if not (roster and _is_finished(folder, config)):
        print(f"Waiting for {rules.sites} sites.", flush=True)
        if roster:
            link.wait_for_quorum()
        else:
            link.wait_for(rules.sites)
        print("They are connected, and now read their images.", flush=True)
    sets_of_sites = set()

    def make_federation(
        folder: RunFolder | None, roster: Roster | None, config: Config
    ) -> Coordinator:
        """Returns a `Coordinator`, and raises if its sites differ from an earlier call's.

        The losses of `--candidates` can be compared only on the same sites.
        """
        federation = _make_coordinator(link, folder, roster, config)
        sets_of_sites.add(tuple(federation.data.site_names))
        if len(sets_of_sites) > 1:
            raise UsageError(_CHANGED_SITES)
        return federation

    config = choose_candidate(
        config,
        deployable,
        lambda candidate: _loss_of_candidate(candidate, make_federation(None, None, candidate)),
        True,
    )
    with seeded(config["seed"], "constructors"):
        federation, classifier = make_federation(folder, roster, config), make_classifier(config)
    roster = federation.roster
    config = config.completed_by({"algorithm": federation.algorithm, "server": federation.server})
    if workspace.is_resuming and federation.secure_threshold:
        _refund_unopened_round(folder, federation.opened)
    run = Run(federation, measures=[classifier], callbacks=callbacks, config=config)
    run.resume_command = f"{command} --resume {shlex.quote(str(folder.path))}"
    with folder.claimed():
        workspace.check_unused()
        roster.write(folder.sites)
        if not workspace.is_resuming:
            federation.opened.write()
    return run.train()


def _is_finished(folder: RunFolder, config: Config) -> bool:
    return (folder.read_checkpoint() or {}).get("round") == config["rounds"]


def _refund_unopened_round(folder: RunFolder, opened: Opened) -> None:
    """Takes the last round off the privacy ledger if the server unmasked none of its sums.

    That round has revealed nothing, and so may be run again.
    """
    is_known = opened.path and opened.path.exists()  # without the record, any sum may be open
    if is_known and (spent := Spent(folder.ledger)).rounds and not opened.has_round(spent.rounds):
        spent.rounds -= 1
        spent.write()


def _loss_of_candidate(config: Config, run: Coordinator) -> float:
    """Fits a head on one of the `--candidates` at the sites, and returns its loss, or NaN."""
    classifier = make_classifier(config)
    if not classifier.applies_to(run):
        return math.nan
    run.prepare(Ranks(), 1)
    run.open_sites()
    fitter = HeadFitter(classifier.census_for(run.data, is_deployed=True))
    task = classifier.task_of(run)
    try:
        fitted = fitter.fit(run, task, run.method.encoder, at_real_sites, Progress(0, 1), False)
    except SiteLeft as error:
        raise UsageError(_CHANGED_SITES) from error
    if len(fitter.present) < len(run.clients):
        raise UsageError(_CHANGED_SITES)
    return fitted.loss if fitted else math.nan


def _make_coordinator(
    link: Link, folder: RunFolder | None, roster: Roster | None, config: Config
) -> Coordinator:
    """Returns the run's federation, of the roster's sites or else of all that are online.

    Without a `folder` it only tries a candidate, and stores nothing.
    """
    parts = make_parts(config)
    classes = roster.classes if roster else config["data.classes"] or []

    def terms(raw_range: list[float] | None) -> Terms:
        """Returns the run's terms, after setting `--data.range` to `raw_range` if given."""
        nonlocal config
        if raw_range:
            config = config.with_values({"data.range": raw_range})
        sites = len(roster.names if roster else link.online())
        return terms_of(config, parts["method"], classes, sites)

    if roster and folder:  # a run that has no checkpoint yet evaluates before its first round
        with suppress(EverySiteFailed):  # the first exchange then waits for them
            link.greet()
        if StoredOptions(read_file(folder.config)).needs_recount:
            roster = roster.counted_again(link, terms)
    roster = roster or Roster.call(link, classes, terms)
    founders = roster.founders()
    data = facts_of(config, classes, founders.names, sum(founders.images))
    keep, roster_file = (
        float(config["data.keep"]),
        folder.sites if folder and link.rules.join else None,
    )
    opened = Opened(folder.path / "opened.json" if folder else None, roster.run)
    options = options_of(config, parts | {"data": data})
    return Coordinator(link, roster, terms(None), keep, roster_file, opened, **options)
