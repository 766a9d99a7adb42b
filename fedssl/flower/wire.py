"""What travels between the server and a site, as Flower's records."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedssl.federation import Weights, nest, unnest


@dataclass(frozen=True)
class Payload:
    """Plain values, the tensors of a `Message` or an `Update`, and at first the frozen ones."""

    facts: dict[str, Any]
    weights: Weights = field(default_factory=dict)
    extras: Weights = field(default_factory=dict)
    frozen: Weights = field(default_factory=dict)

    def tensors(self) -> Weights:
        sets = {"weights": self.weights, "extras": self.extras, "frozen": self.frozen}
        return {key: t for name, each in sets.items() for key, t in nest(name, each).items()}

    def pack(self) -> RecordDict:
        tensors = self.tensors()
        arrays = {name: Array(tensor.numpy(force=True)) for name, tensor in tensors.items()}
        facts = ConfigRecord({"json": json.dumps(self.facts)})
        return RecordDict({"facts": facts, "tensors": ArrayRecord(arrays)})

    @classmethod
    def unpack(cls, content: RecordDict) -> "Payload":
        arrays = content.array_records["tensors"]
        tensors = {name: torch.tensor(array.numpy()) for name, array in arrays.items()}
        facts = json.loads(str(content.config_records["facts"]["json"]))
        return cls(facts, *(unnest(name, tensors) for name in ("weights", "extras", "frozen")))


@dataclass(frozen=True)
class VisitRequest:
    """What a site needs to play its client in one exchange.

    Attributes:
        flags: The run's options, as a layer.
        scaling: The mean and std of the encoder's input.
        run: Names the site's folder of states.
        checksum: What the site's images gave when the run began.
        task: The name of the query, or of a question about the classifier.
        state: The round whose state to start from; None on the first visit.
        checkpointed: The round whose state the server's checkpoint would need.
        is_held: Whether the weights are those that came with this round's first query.
    """

    flags: dict[str, str]
    scaling: dict[str, list[float]]
    run: int
    client: int
    clients: int
    checksum: int
    done: int
    rounds: int
    task: str
    state: int | None
    checkpointed: int | None
    is_held: bool = False

    def payload(self, round: int, weights: Weights, extras: Weights) -> Payload:
        """The round is for the site's log."""
        return Payload(asdict(self) | {"round": round}, weights, extras)
