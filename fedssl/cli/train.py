"""`fedssl train`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedssl.cli import help
from fedssl.options.layers import Layer, read_arguments

if TYPE_CHECKING:
    from fedssl.run.config import Config


def train(arguments: Sequence[str]) -> int:
    """Returns 0 when done or paused, 1 after a failure, and 128 + its number after a signal."""
    layers = read_arguments(arguments)
    asked = {name for name in ("h", "help", "help_all") if layers[-1].pop(name, None)}
    chosen = [role for role in help.ROLES if role in layers[-1]]
    if "help_all" in asked:
        print(help.help_text(configure(layers)))
    elif asked and chosen:
        print(help.flags_of(chosen, configure(layers)))
    elif asked:
        print(help.SHORT)
    else:
        from fedssl.run.building import make_run

        return make_run(configure(layers)).train()
    return 0


def configure(layers: list[Layer]) -> "Config":
    from fedssl.run import building  # which loads torch, for seconds

    return building.configure(layers)
