"""`fedssl deploy`."""

import shlex
import signal
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import yaml

from fedssl.cli.commands.base import Command
from fedssl.data.sources.listing import in_order
from fedssl.errors import UsageError
from fedssl.options.layers import Layer
from fedssl.options.limits import Positive, Range, Share
from fedssl.run.building import make_parts
from fedssl.run.config import Config
from fedssl.run.workspace import Workspace
from fedssl.runtime.text import listed, printable
from fedssl.storage import code

if TYPE_CHECKING:
    from fedssl.flower.kit import Settings

_MOST_LOCAL_SITES = 64

_NEXT_STEPS = """\
{kit} has a folder for the server, and one in sites/ for each of {names}.
Give each site its own folder alone, over a channel that you trust: it holds the site's key.
  At the server, in its folder:  ./start.sh &   and once:  ./register.sh
  At each site, in its folder:   set source in site.toml, and then:  ./start.sh
  At the server, to train:       ./run.sh
Whoever can reach port {port} can make the sites run code, so open it only to them."""


@dataclass
class Deploy(Command):
    """Run a deployment on this machine, or write the kits for real ones.

    Args:
        local: Start a server and a site for each folder in --data.source, train, and stop them.
        kit: A new folder for the keys and scripts of the server and of each site.
        sites: The sites of a kit, as names with commas; by default the folders in --data.source.
        host: The name or address under which the sites of a kit reach the server.
        port: The server's port in a kit.
        timeout: The seconds to wait for the sites, and for each reply.
        quorum: The share of a round's sites that must reply, or else the run stops.
        deadline: The seconds after which a round closes if it has its quorum.
    """

    paths = ""
    shares = ("",)

    local: bool = False
    kit: str | None = None
    sites: str | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Range(at_least=1, at_most=65_535)] = 8000
    timeout: Positive[float] = 3600
    quorum: Share[float] = 0.0
    deadline: float | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        if self.local == bool(self.kit):
            raise UsageError("fedssl deploy needs one of --local and --kit FOLDER: give just one")
        if not find_spec("flwr"):
            raise UsageError('fedssl deploy needs Flower: pip install "fedssl[flower]"')
        Range(above=0, at_most=self.timeout).check("deadline", self.deadline)
        from fedssl.flower.server import deployable

        config = deployable(layers)
        make_parts(config)  # so that a mistake is refused before anything starts
        return self._try_here(config) if self.local else self._write_kit(config)

    def _try_here(self, config: Config) -> int:
        from fedssl.flower.kit import Kit
        from fedssl.flower.local import SITES_AT_ONCE, free_ports, run_here

        sites, workspace = _site_folders(config), Workspace(config)
        out = workspace.folder.path
        if len(sites) > _MOST_LOCAL_SITES:
            raise UsageError(
                f"--data.source has {len(sites)} sites, and --local starts {_MOST_LOCAL_SITES} at "
                "most: simulate them with fedssl train"
            )
        flags = self.shared_flags + ([] if workspace.options.resume else [f"--out={out}"])
        own = {"root": config["data.root"], "accelerator": config["accelerator"]}
        own |= {key: config[f"data.{key}"] for key in ("proxy", "encoding")}
        own = {key: value for key, value in own.items() if value is not None}
        port, *own_ports = free_ports(1 + len(sites))
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with tempfile.TemporaryDirectory(prefix="fedssl-") as folder:
                kit = Kit(Path(folder), "127.0.0.1", port)
                kit.write_server(
                    self._run_config(flags, len(sites), SITES_AT_ONCE), _modules(config)
                )
                for (name, source), own_port in zip(sites.items(), own_ports, strict=True):
                    kit.write_site(name, {"source": str(source), **own}, own_port)
                print(f"Starting a server and {len(sites)} sites, with logs in {out / 'logs'}.")
                return 0 if run_here(kit, list(sites), out / "logs") else 1
        finally:
            signal.signal(signal.SIGTERM, previous)

    def _write_kit(self, config: Config) -> int:
        from fedssl.flower.kit import Kit

        given = [name.strip() for name in (self.sites or "").split(",") if name.strip()]
        names = given or list(_site_folders(config))
        if len(in_order(names)) < len(names):
            raise UsageError(f"two of --sites {listed(names)} share a name: rename one")
        kit = Kit(Path(self.kit or "").expanduser(), self.host, self.port)
        if kit.folder.exists() and (kit.folder.is_file() or any(kit.folder.iterdir())):
            raise UsageError(f"--kit {kit.folder} is not empty, and may hold keys: choose another")
        try:
            flags = ["--config", "config.yaml", "--out", "run"]
            kit.write_server(self._run_config(flags, len(names)), _modules(config))
            options = yaml.safe_dump(config.nested(), allow_unicode=True, sort_keys=False)
            (kit.server / "config.yaml").write_text(options, encoding="utf-8")
            for name in names:
                kit.write_site(name, {"source": "images"})
        except OSError as error:
            raise UsageError(f"cannot write --kit {kit.folder} ({error}): change it") from error
        print(_NEXT_STEPS.format(kit=printable(kit.folder), names=listed(names), port=self.port))
        return 0

    def _run_config(self, flags: list[str], sites: int, at_once: int = 0) -> "Settings":
        rules = {"timeout": self.timeout, "quorum": self.quorum, "deadline": self.deadline or 0}
        return {
            "flags": shlex.join(flags),
            "sites": sites,
            **rules,
            "join": True,
            "at_once": at_once,
        }


def _site_folders(config: Config) -> dict[str, Path]:
    source = Path(config["data.source"]).expanduser().absolute()
    folders = source.iterdir() if source.is_dir() else []
    found = {f.name: f for f in folders if f.is_dir() and not f.name.startswith((".", "__MACOSX"))}
    if not found:
        raise UsageError(
            f"--data.source {config['data.source']} has no folders: give a folder with one for "
            "each site, or --sites with --kit"
        )
    return {name: found[name] for name in in_order(found)}


def _modules(config: Config) -> code.Sources:
    return code.sources_of(config.chosen_classes())
