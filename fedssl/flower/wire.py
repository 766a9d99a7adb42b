"""What travels between the server and a site, and how it is packed into Flower's records."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedssl.federation import Weights, nest
from fedssl.runtime.schedules import Progress

_SETS = ("weights", "extras", "frozen")


@dataclass(frozen=True)
class Payload:
    """The content of one message, in either direction.

    Attributes:
        facts: Plain values, which travel as JSON.
        weights: The weights of a `Message` on the way down, or the delta of an `Update` on the way
            up.
        extras: The extras of either.
        frozen: The model's frozen tensors, which a site is sent only once.
    """

    facts: dict[str, Any]
    weights: Weights = field(default_factory=dict)
    extras: Weights = field(default_factory=dict)
    frozen: Weights = field(default_factory=dict)

    def tensors(self) -> Weights:
        """Returns all its tensors, uncopied, each name prefixed by weights, extras or frozen."""
        return {key: t for name in _SETS for key, t in nest(name, getattr(self, name)).items()}

    def pack(self) -> RecordDict:
        """Returns the payload as Flower's records.

        Each set of tensors becomes one array of safetensors bytes, as Flower makes two calls for
        every array that it carries. The order of their names travels beside it.
        """
        sets = {name: tensors for name in _SETS if (tensors := getattr(self, name))}
        facts: dict[str, Any] = {name: list(sets[name]) for name in sets}
        facts["json"] = json.dumps(self.facts)
        content = RecordDict({"facts": ConfigRecord(facts)})
        for name, tensors in sets.items():
            dense = {key: np.array(t.numpy(force=True), order="C") for key, t in tensors.items()}
            whole = Array("uint8", (), "safetensors", safetensors.numpy.save(dense))
            content[name] = ArrayRecord({name: whole})
        return content

    @classmethod
    def unpack(cls, content: RecordDict) -> "Payload":
        facts: Any = content.config_records["facts"]
        sets = {}
        for name, record in content.array_records.items():
            arrays = safetensors.numpy.load(record[name].data)
            sets[name] = {key: torch.from_numpy(arrays[key]) for key in facts[name]}
        return cls(facts_in(content), **sets)


def facts_in(content: RecordDict) -> dict[str, Any]:
    """Returns a payload's plain values, without reading its tensors."""
    return json.loads(str(content.config_records["facts"]["json"]))


def as_halves(weights: Weights, names: Collection[str]) -> Weights:
    """Returns the weights with the named ones as float16."""
    return {name: t.half() if name in names else t for name, t in weights.items()}


def from_halves(weights: Weights) -> Weights:
    """Returns the weights with all that are float16 as float32."""
    return {name: t.float() if t.dtype == torch.half else t for name, t in weights.items()}


@dataclass(frozen=True)
class VisitRequest:
    """What a site needs, beside the run's terms, to run its client in one exchange.

    Attributes:
        scaling: The mean and std of the encoder's input.
        run: The run's number, which names the site's folder for it.
        client: The index of the site's client.
        clients: How many clients the run has.
        done: How many rounds are finished.
        rounds: How many the run has in all.
        task: The name of the query.
        state: The round whose stored state to start from; None on the first visit.
        checkpointed: The round whose state the server's checkpoint would need.
        is_held: Whether the weights are those that came with this round's first query.
        redraws_split: Whether the run began before sites stored their splits, so that the site
            must draw its split again as it did then.
    """

    scaling: dict[str, list[float]]
    run: int
    client: int
    clients: int
    done: int
    rounds: int
    task: str
    state: int | None
    checkpointed: int | None
    is_held: bool = False
    redraws_split: bool = False

    @property
    def progress(self) -> Progress:
        return Progress(self.done, self.rounds)
