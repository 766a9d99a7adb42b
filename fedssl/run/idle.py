"""Flags that were given and would do nothing."""

from collections.abc import Iterator

from fedssl.errors import UsageError
from fedssl.options.effect import SWITCHES, with_effect
from fedssl.run.config import Config
from fedssl.runtime.text import listed
from fedssl.storage.migrations import is_stored

_OF_A_FEDERATION = (
    *("algorithm", "compression", "secure_", "fault", "drop_nonfinite", "one_batch"),
    *("parallel", "method.user_", "classifier.alone"),
)


def idle_flags(config: Config) -> Iterator[str]:
    """A line for those of files. One that was typed is refused, unless its switch was typed too,
    as in a sweep over both."""
    layers, values = config.layers, config.values()
    typed = layers[-1] if layers and not is_stored(layers[-1]) else {}
    if config.make("run").resume:
        return
    given = {flag for layer in layers if not is_stored(layer) for flag in layer}
    if values["centralized"]:
        if dropped := sorted(flag for flag in given if flag.startswith(_OF_A_FEDERATION)):
            yield f"--centralized has no clients, and drops --{listed(dropped, 20)}."
        return
    for flag in sorted((given & SWITCHES.keys() & values.keys()) - with_effect(values).keys()):
        line = f"--{flag} does nothing with --{SWITCHES[flag]} {values.get(SWITCHES[flag])}"
        if flag in typed and SWITCHES[flag] not in typed:
            raise UsageError(f"{line}: change that, or drop it")
        yield f"{line}."
