"""`fedssl server`: what the server's operator runs, in the server's folder of a kit."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from fedssl.cli.commands.base import Command
from fedssl.cli.deployment import start_as
from fedssl.errors import UsageError
from fedssl.options.layers import Layer
from fedssl.options.sections import filled
from fedssl.runtime.text import printable

if TYPE_CHECKING:
    from fedssl.flower.kit import Kit


@dataclass
class Server(Command):
    """In a kit's server folder: start, run, status, register [NAME.pub]... or renew.

    Args:
        resume: With run, the folder of a run to go on with.
        attached: With start, whether to end when the standard input closes.
    """

    paths = "ACTION..."

    resume: str | None = None
    attached: bool = False

    def run(self, paths: list[str], layers: list[Layer]) -> int | None:
        start_as("server", action := paths[0], self.attached)
        from fedssl.flower.kit import Kit, read_settings

        address = read_settings(Path("server.toml"))
        kit = Kit(Path(), Path("new-sites"), address["host"], address["port"])
        if action == "start":
            from fedssl.flower.superlink import listen

            listen(address.get("interface", kit.interface), kit.port)
        elif action == "run":
            from fedssl.flower.link import Rules, SitesKeepFailing
            from fedssl.flower.server import serve_at_hub, starting_or_resuming

            rules = filled(Rules, read_settings(Path("run.toml")), "run.toml")
            flags = ["--resume", self.resume] if self.resume else shlex.split(rules.flags)
            try:
                return serve_at_hub(Path(), starting_or_resuming(flags), rules, "./run.sh")
            except SitesKeepFailing as error:
                print("error:", printable(error), file=sys.stderr)
                return 3  # on which the kit's systemd unit does not start it again
        elif action == "status":
            from fedssl.flower.grid_socket import RemoteGrid
            from fedssl.flower.status import status_lines

            print(*map(printable, status_lines(RemoteGrid(Path()).status())), sep="\n")
        elif action == "renew":
            kit.renew()
            print("The certificate lasts another year. Start the server again to use it.")
        else:
            for entry in paths[1:]:
                print(printable(_register(kit, entry)))
            print(printable(f"The server admits {', '.join(kit.admitted()) or 'no site yet'}."))
        return None


def _register(kit: "Kit", entry: str) -> str:
    """Adds a site to the deployment, and returns a line for the operator.

    If `entry` is the path of a site's `NAME.pub`, the server admits that key. If it is a new site's
    name, the folder of scripts for that site is written.
    """
    from fedssl.data.sources.listing import name_key

    is_key = entry.endswith(".pub")
    name = unquote(Path(entry).stem) if is_key else entry
    if name_key(name) in map(name_key, kit.admitted()):
        raise UsageError(
            f"there is a site {name} already: choose another name, or delete its key in sites/"
        )
    if is_key:
        return f"{name} is admitted. Check with it that its key is {kit.admit(Path(entry))}"
    if Path(entry).is_file():
        raise UsageError(f"{entry} is no public key: give the NAME.pub that key.sh writes")
    if name_key(name) in (name_key(unquote(folder.name)) for folder in kit.sites.glob("*")):
        raise UsageError(f"{kit.sites} has a folder for {name} already: choose another name")
    kit.write_site(name, {"source": "images"})
    return f"Move {kit.site(name)} to that site, and register the key that its ./key.sh writes."
