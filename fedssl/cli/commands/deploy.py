"""`fedssl deploy`: tries a deployment on this machine, or writes the kit for a real one.

A kit is a folder of settings and scripts for the server, and one for each site. The terms are what
the run asks of a site: its flags, its code and the kinds of its queries.
"""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import yaml

from fedssl.cli.commands.base import Command
from fedssl.cli.deployment import require_flower
from fedssl.data.sources import open_source
from fedssl.data.sources.listing import Hints, class_key, in_order
from fedssl.data.sources.targets import FINDINGS, NUMBER, columns_in, with_targets
from fedssl.errors import UsageError
from fedssl.options.layers import Layer
from fedssl.options.limits import Positive, Range, Share
from fedssl.options.marks import Needs
from fedssl.run.candidates import open_candidates
from fedssl.run.config import Config
from fedssl.run.idle import remarks_on_flags
from fedssl.run.parts import make_parts
from fedssl.run.resolving import absolute_paths
from fedssl.run.roles import ROLES
from fedssl.run.workspace import Workspace
from fedssl.runtime.text import listed, printable
from fedssl.storage import FORMAT_VERSION, code

if TYPE_CHECKING:
    from fedssl.flower.link import Rules
    from fedssl.flower.terms import Terms

_MOST_LOCAL_SITES = 64

_NEXT_STEPS = """\
{kit} has a folder for the server, and one in sites/ for each of {names}.
Give each site its own folder, over a channel that you trust to leave it unchanged.
  At the server:  ./start.sh &
  At each site:   ./key.sh, and send the server the NAME.pub that it writes
  At the server:  ./register.sh NAME.pub
  At each site:   set source in site.toml, read what ./review.sh says, and then:  ./start.sh
  At the server:  ./run.sh"""


@dataclass
class Deploy(Command):
    """Run a deployment on this machine, or write the kits for real ones.

    Args:
        local: Start a server and a site for each folder in --data.source, train, and stop them.
        kit: A new folder for the settings and scripts of the server and of each site.
        sites: The sites of a kit, as names with commas; by default the folders in --data.source.
        host: The name or address under which the sites of a kit reach the server.
        port: The server's port in a kit.
        timeout: The seconds to wait for the sites, for each reply, and for a site to come back.
        quorum: The share of a round's sites that must reply, or else it waits for them.
        deadline: The seconds after which a round closes if enough sites have replied.
    """

    paths = ""
    shares = ("",)

    local: bool = False
    kit: str | None = None
    sites: Annotated[str | None, Needs("kit")] = None
    host: Annotated[str, Needs("kit")] = "127.0.0.1"
    port: Annotated[int, Range(at_least=1, at_most=65_535), Needs("kit")] = 8000
    timeout: Positive[float] = 3600
    quorum: Share[float] = 0.51
    deadline: Positive[float | None] = None

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        if self.local == bool(self.kit):
            raise UsageError("fedssl deploy needs one of --local and --kit FOLDER: give just one")
        require_flower()
        from fedssl.flower.deployable import deployable, rehearse
        from fedssl.flower.link import Rules
        from fedssl.flower.policy import Policy
        from fedssl.flower.terms import CLASSIFIER

        config = deployable(layers)
        given = [name.strip() for name in (self.sites or "").split(",") if name.strip()]
        folders = {} if given and self.kit else _site_folders(config)
        if len(in_order(names := list(folders) or given)) < len(names):
            raise UsageError(f"two of --sites {listed(names)} share a name: rename one")
        flags = []
        if config["data.classes"] is None and not config.resume:
            stated = _find_what_to_predict(folders.values(), config, self.local)
            config = config.with_values(stated)
            flags += [f"--{flag}={json.dumps(value)}" for flag, value in stated.items()]
            predicted = listed([name for own in stated.values() for name in own], 20)
            print(f"Every site is told what to predict: {predicted or 'nothing'}.")
        deadline, terms = self.deadline or 0, rehearse(config, names)
        rules = Rules(sites=len(names), timeout=self.timeout, quorum=self.quorum, deadline=deadline)
        if terms.sites_in_moments:
            for objection in Policy(source="").against_moments_over(terms.sites_in_moments):
                print(f"By default a real site refuses this run, as {objection}.")
        if self.local:
            rules = replace(rules, retry=False)  # nothing would start a program again that died
            return self._run_locally(config, terms, rules, folders, [*self.shared_flags, *flags])
        if CLASSIFIER not in terms.queries and config["classifier.enabled"]:
            print("The run will make no classifier. For one, state --data.classes.")
        self._write_kit(config, terms, rules, names)
        return 0

    def _run_locally(
        self,
        config: Config,
        terms: "Terms",
        rules: "Rules",
        sites: dict[str, Path],
        flags: list[str],
    ) -> int:
        """Starts a server and the sites from a temporary kit, and trains. Returns the exit status.

        Args:
            config: The run's settings.
            terms: What the run asks of a site, all of which these sites approve.
            rules: How long the server waits, and for how many sites.
            sites: Each site's folder of images, by its name.
            flags: The run's flags, for the server.
        """
        from fedssl.flower.allowed_flags import needing_approval
        from fedssl.flower.kit import Kit, make_site_key
        from fedssl.flower.local import free_port, running
        from fedssl.flower.server import serve_at_hub

        workspace = Workspace(config)
        logs = workspace.folder.path / "logs"
        if len(sites) > _MOST_LOCAL_SITES:
            raise UsageError(
                f"--data.source has {len(sites)} sites, and --local starts {_MOST_LOCAL_SITES} at "
                "most: simulate them with fedssl train"
            )
        flags += [] if config.resume else [f"--out={workspace.folder.path}"]
        paths = {key: config[f"data.{key}"] for key in ("root", "proxy")}
        site_settings: dict[str, object] = {
            key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path
        }
        tables = absolute_paths(config).get("data.labels", [])
        site_settings |= {"accelerator": config["accelerator"], "tables": tables}
        site_settings |= {
            key: text for key in ("encoding", "group") if (text := config[f"data.{key}"])
        }
        # Whoever gave these flags is every site's operator too.
        approved = [terms.bundle_hash, *(terms.flags[role] for role in ROLES)]
        approved += [terms.flags["encoder"]] if config.origin.is_own else []
        approved += needing_approval(terms.flags).values()
        policy = {"masking": config["secure_aggregation"], "approved": approved, "own_row": True}
        policy |= {"fewest_for_moments": 1}
        with tempfile.TemporaryDirectory(prefix="fedssl-") as folder:
            kit = Kit(Path(folder, "server"), Path(folder, "sites"), "127.0.0.1", free_port())
            kit.write_server(asdict(rules), terms, {})
            for name, source in sites.items():
                kit.write_site(name, {"source": str(source), **site_settings}, policy)
                kit.admit(make_site_key(kit.site(name))[0])
            print(f"Starting a server and {len(sites)} sites, with logs in {logs}.")
            with running(kit, list(sites), logs):
                status = serve_at_hub(kit.server, flags, rules, "fedssl deploy --local")
            for heads in kit.sites.glob("*/results/*/heads"):
                shutil.copytree(heads, workspace.folder.path / "heads", dirs_exist_ok=True)
            return status

    def _write_kit(self, config: Config, terms: "Terms", rules: "Rules", names: list[str]) -> None:
        from fedssl.flower.kit import Kit

        folder = Path(self.kit or "").expanduser()
        kit = Kit(folder / "server", folder / "sites", self.host, self.port)
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UsageError(f"--kit {folder} is not empty, and may hold keys: choose another")
        flags = "--config config.yaml --out run"
        flags += "" if config["secure_aggregation"] else " --secure_aggregation false"
        config = config.completed_by(make_parts(config))
        for remark in remarks_on_flags(config):
            print(printable(remark))
        options = config.nested() | {"format_version": FORMAT_VERSION}
        options["candidates"] = open_candidates(config) or None
        files = code.sources_of(config.chosen_code())
        files["config.yaml"] = yaml.safe_dump(options, allow_unicode=True, sort_keys=False).encode()
        try:
            kit.write_server(asdict(rules) | {"flags": flags}, terms, files)
            for name in names:
                kit.write_site(name, {"source": "images"})
        except OSError as error:
            raise UsageError(f"cannot write --kit {folder} ({error}): change it") from error
        print(_NEXT_STEPS.format(kit=printable(folder), names=listed(names)))


def _site_folders(config: Config) -> dict[str, Path]:
    """Returns each folder in `--data.source` by its name, in the order of the clients."""
    source = Path(config["data.source"]).expanduser().absolute()
    folders = source.iterdir() if source.is_dir() else []
    sites = {f.name: f for f in folders if f.is_dir() and not f.name.startswith((".", "__MACOSX"))}
    if not sites:
        raise UsageError(
            f"--data.source {config['data.source']} has no folders: give a folder with one for "
            "each site, or --sites with --kit"
        )
    return {name: sites[name] for name in in_order(sites)}


def _find_what_to_predict(
    folders: Iterable[Path], config: Config, is_local: bool
) -> dict[str, list[str]]:
    """Returns `data.classes` and perhaps `data.targets`, as found in the sites' folders here.

    Every site is told these. If a site shares no class name with any other, its names are left out,
    since its folders may be named after patients.

    Args:
        folders: Each site's images.
        config: The flags for reading them.
        is_local: Whether the names stay on this machine. If not, the sites' names must agree.
    """
    root, encoding = Path(config["data.root"]).expanduser(), config["data.encoding"]
    tables = [Path(path).expanduser() for path in config["data.labels"] or ()]
    columns, hints = columns_in(config["data.targets"]), Hints(False, encoding, "none", True)
    sources = [
        with_targets(open_source(folder, root, False, hints), tables, columns, None, hints)
        for folder in folders
    ]
    kinds: dict[str, str] = {}
    for name, kind in columns_in([column for source in sources for column in source.columns]):
        kinds[name] = kind if kind in (NUMBER, FINDINGS) else kinds.get(name, str(kind))
    stated = {"data.targets": [f"{name}:{kind}" for name, kind in kinds.items()]}
    if len(kinds) > 1 or NUMBER in kinds.values():
        return stated | {"data.classes": []}
    names_by_site = [[t.name for t in source.targets] or source.classes for source in sources]
    holders = Counter(class_key(name) for own in names_by_site for name in own)
    shared = [own for own in names_by_site if any(holders[class_key(name)] > 1 for name in own)]
    classes = in_order((name for own in shared for name in own), class_key)
    if not is_local and any(len(own) < len(classes) for own in shared):
        raise UsageError(
            "the sites' folders have different names, which may be patients', and a kit would "
            f"tell them to all: give --data.classes, from {listed(classes, 20)}"
        )
    return {"data.classes": classes} | (stated if columns or FINDINGS in kinds.values() else {})
