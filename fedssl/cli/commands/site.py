"""`fedssl site`."""

import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.base import Command
from fedssl.cli.roles import become
from fedssl.options.layers import Layer


@dataclass
class Site(Command):
    """In a site's folder of a kit: start, or review what the run asks.

    Args:
        attached: With start, whether to end when the standard input closes.
    """

    paths = "ACTION"

    attached: bool = False

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        become("site", paths[0], self.attached)
        from fedssl.flower.client import SiteClient
        from fedssl.flower.kit import read_settings
        from fedssl.flower.policy import Policy
        from fedssl.flower.review import review

        if paths[0] == "review":
            lines, passes = review(Policy.of(read_settings(Path("site.toml"))), Path())
            print(*lines, sep="\n")
            return int(not passes)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            SiteClient(Path()).run()
        return 0
