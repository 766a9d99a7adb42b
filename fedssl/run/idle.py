"""Finds the flags that do nothing in a run, from the `Needs` in their types.

Such a flag is idle, and its switch is the flag whose value makes it so: `--fault` is idle while its
switch `--faulty` is 0. An idle flag is an error, but the run only remarks on it:

- if it comes from a file;
- if its switch was typed too, as a sweep over both does;
- if its switch chooses the kind of run, which is a class or `--centralized`. So one set of flags,
  such as a batch size and a number of clients, can be laid over every config.

No message names a flag that came from a stored config or from one of fedssl's own recipes.
"""

from collections import defaultdict
from collections.abc import Sequence

from fedssl.errors import UsageError
from fedssl.options.layers import Implied, Layer
from fedssl.options.marks import ReplacedBy, spelled
from fedssl.run.config import Config
from fedssl.runtime.text import listed
from fedssl.storage.migrations.run_options import is_stored

_MOST_NAMED = 20


def idle_flags(config: Config) -> dict[str, str]:
    """Returns the switch of each flag that does nothing in this config, whoever set the flag.

    If a flag's switch is idle itself, the flag is too, and gets the switch at the root of that.
    """
    values = config.values() | dict(config.classes)

    def switch_of(flag: str, visited: tuple[str, ...] = ()) -> str | None:
        if flag not in config.options or flag in visited:
            return None
        for need in config.options[flag].needs:
            if root := switch_of(need.switch, (*visited, flag)):
                return root
            if not need.is_met(values):
                return need.switch
        return None

    return {flag: switch for flag in config.options if (switch := switch_of(flag))}


def refuse_idle_flags(configs: Sequence[Config]) -> None:
    """Raises a `UsageError` for a flag that does nothing, unless it is only to be remarked on.

    Args:
        configs: The run's config, or one for each of its `--candidates`. A flag is refused only if
            it would be refused in all of them.
    """
    refusable = [
        {f: s for f, s in _idle_of_user(config).items() if _is_error(config, f, s)}
        for config in configs
    ]
    for flag, switch in refusable[0].items():
        if all(flag in own for own in refusable):
            raise UsageError(f"{_sentence(configs[0], [flag], switch)}: change that, or drop it")


def remarks_on_flags(config: Config) -> list[str]:
    """Returns lines that tell the user which of their flags were dropped, and which are idle."""
    by_switch = defaultdict(list)
    for flag, switch in _idle_of_user(config).items():
        by_switch[switch].append(flag)
    idle = [f"{_sentence(config, flags, switch)}." for switch, flags in by_switch.items()]
    return [*_remarks_on_dropped(config), *idle]


def written_layers(config: Config) -> list[Layer]:
    """Returns the layers that the user wrote: their config files, and last their typed flags."""
    return [own for own in config.layers if not isinstance(own, Implied) and not is_stored(own)]


def _idle_of_user(config: Config) -> dict[str, str]:
    """Returns the switch of each idle flag that the user wrote and meant to have an effect."""
    if config.resume:  # the run has been through this, and `resume.py` judges what changes
        return {}
    last_layer = {flag: n for n, layer in enumerate(config.layers) for flag in layer}
    written = {id(layer) for layer in written_layers(config)}
    found = {}
    for flag, switch in sorted(idle_flags(config).items()):
        is_written = flag in last_layer and id(config.layers[last_layer[flag]]) in written
        if not is_written or not _asks_for_something(config, flag):
            continue
        # A file that spells out a whole recipe names many defaults.
        if flag not in written_layers(config)[-1] and config[flag] == config.options[flag].default:
            continue
        # To give --local_steps over a file's --local_epochs is to override them.
        needs = config.options[flag].needs
        is_replaced = any(isinstance(need, ReplacedBy) and need.switch == switch for need in needs)
        if not (is_replaced and last_layer.get(switch, 0) > last_layer[flag]):
            found[flag] = switch
    return found


def _asks_for_something(config: Config, flag: str) -> bool:
    """Returns False for a flag that only turns off what is off anyway, such as `--dropout 0`."""
    value, default = config.get(flag), config.options[flag].default
    if flag in config.classes:
        return value != default
    is_off = value is None or value is False or value == default == 0
    return flag in config.given and not is_off


def _is_error(config: Config, flag: str, switch: str) -> bool:
    """Returns whether an idle flag is refused, and not only remarked on, by the rules above."""
    typed = written_layers(config)[-1]
    chooses_kind_of_run = switch in config.classes or switch == "centralized"
    return flag in typed and switch not in typed and not chooses_kind_of_run


def _sentence(config: Config, flags: list[str], switch: str) -> str:
    named = listed([f"--{flag}" for flag in flags], _MOST_NAMED)
    verb = "does" if len(flags) == 1 else "do"
    return f"{named} {verb} nothing with --{switch} {spelled(config[switch])}"


def _remarks_on_dropped(config: Config) -> list[str]:
    lines, values = [], config.values()
    for flag, text, owner in config.dropped:
        if str(values.get(flag)) != text:
            cls = values[flag.partition(".")[0]]
            now = f"uses {values[flag]}" if flag in values else "has no such option"
            lines.append(f"Dropped --{flag} {text}, which was for {owner}: {cls} {now}.")
    return lines
