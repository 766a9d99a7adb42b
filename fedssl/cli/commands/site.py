"""`fedssl site`: what a site's operator runs, in the site's folder of a kit."""

import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.base import Command
from fedssl.cli.deployment import start_as
from fedssl.options.layers import Layer
from fedssl.runtime.text import printable


@dataclass
class Site(Command):
    """In a site's folder of a kit: make its key, start, or review what the run asks.

    Args:
        attached: With start, whether to end when the standard input closes.
    """

    paths = "ACTION"

    attached: bool = False

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        start_as("site", paths[0], self.attached)
        from fedssl.flower.kit import SITE_KEY, make_site_key, read_settings

        if paths[0] == "review":
            from fedssl.flower.policy import Policy
            from fedssl.flower.review import review

            lines, passes = review(Policy.of(read_settings(Path("site.toml"))), Path())
            print(*lines, sep="\n")
            return int(not passes)
        if paths[0] == "key" or not Path(SITE_KEY).exists():
            file, fingerprint = make_site_key(Path())
            print(printable(f"Send {file} to the server, and keep {SITE_KEY} here."))
            print(f"Check with the server that the key is {fingerprint}", flush=True)
        if paths[0] == "start":
            from fedssl.flower.executor import Executor

            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                Executor(Path()).run()
        return 0
