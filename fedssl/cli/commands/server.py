"""`fedssl server`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from fedssl.cli.commands.base import Command
from fedssl.cli.roles import become
from fedssl.errors import UsageError
from fedssl.options.layers import Layer
from fedssl.options.sections import filled
from fedssl.runtime.text import printable


@dataclass
class Server(Command):
    """In a kit's server folder: start, run, register [NAME]... or renew.

    Args:
        resume: With run, the folder of a run to go on with.
        attached: With start, whether to end when the standard input closes.
    """

    paths = "ACTION..."

    resume: str | None = None
    attached: bool = False

    def run(self, paths: list[str], layers: list[Layer]) -> int | None:
        become("server", action := paths[0], self.attached)
        from fedssl.flower.kit import Kit, read_settings

        address = read_settings(Path("server.toml"))
        kit = Kit(Path(), Path("new-sites"), address["host"], address["port"])
        if action == "start":
            from fedssl.flower.hub import listen

            listen(kit.interface, kit.port)
        elif action == "run":
            from fedssl.flower.link import Rules
            from fedssl.flower.server import serve_at_hub

            rules = filled(Rules, read_settings(Path("run.toml")), "run.toml")
            flags = ["--resume", self.resume] if self.resume else shlex.split(rules.flags)
            return serve_at_hub(Path(), flags, rules, "./run.sh")
        elif action == "renew":
            kit.renew()
            print("The certificate lasts another year. Start the server again to use it.")
        else:
            from fedssl.data.sources.listing import name_key

            admitted = [unquote(key.stem) for key in sorted(Path("sites").glob("*.pub"))]
            for name in paths[1:]:
                if name_key(name) in map(name_key, admitted) or kit.site(name).exists():
                    raise UsageError(f"there is a site {name} already: choose another name")
                kit.write_site(name, {"source": "images"})
                admitted.append(name)
                print(printable(f"Move {kit.site(name)} to that site: it holds the site's key."))
            print(printable(f"The server admits {', '.join(admitted)}."))
        return None
