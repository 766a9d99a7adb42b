"""What a run's summary says of its making, for `compare` to hold it against other runs."""

from collections.abc import Sequence
from typing import Any

from fedssl.options.effect import CHANGEABLE_WITH_EFFECT
from fedssl.run.config import Config
from fedssl.runtime.text import listed
from fedssl.storage import RunFolder, RunRecord, code


def provenance(
    config: Config, objects: Sequence[object], folder: RunFolder, done: int
) -> dict[str, Any]:
    """Its seeds, the user's code, and the defaults of the options that it changes."""
    values = config.values()
    sources = code.sources_of([*config.chosen_classes(), *map(type, objects)])
    before = RunRecord(folder.path).summary if done and folder.summary.exists() else {}
    if files := code.changed(before.get("code", {}), code.hashes(sources)):
        print(f"Warning: {listed(files)} changed since this run's round {done}.", flush=True)
    free = config.changeable() - CHANGEABLE_WITH_EFFECT
    absent = {f: v for f, v in config.defaults().items() if f not in free and values.get(f, v) != v}
    seed, partition = values["seed"], values.get("partition.seed")
    seeds = {"run": seed, "partition": seed if partition is None else partition}
    facts = {"seeds": seeds | {"data": values["data.seed"]}, "if_absent": absent}
    return facts | code.keep_code(folder, sources, before, done)
