"""Who takes part in a deployed run, as kept in its folder."""

import copy
import json
import secrets
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedssl.data.sources.listing import in_order
from fedssl.errors import UsageError
from fedssl.federation import Client
from fedssl.federation.subsets import kept_count
from fedssl.flower.link import Link
from fedssl.flower.records import COUNT
from fedssl.flower.wire import Payload
from fedssl.options.layers import Layer
from fedssl.runtime.files import check_format, replacing
from fedssl.runtime.text import listed
from fedssl.storage import FORMAT_VERSION

SetRange = Callable[[list[float]], object]


@dataclass(frozen=True)
class Roster:
    """Client k is the site `names[k]`, at first in the order that a simulation gives them.

    Attributes:
        run: Tells this run's states from another's at the sites.
        joined: For each site that came later, and so stands last, the rounds done by then.
    """

    run: int
    names: list[str]
    images: list[int]
    checksums: list[int]
    classes: list[str]
    joined: list[int] = field(default_factory=list)

    def count_at(self, done: int) -> int:
        """How many sites take part after so many rounds."""
        return len(self.names) - sum(round > done for round in self.joined)

    def founders(self) -> "Roster":
        count = self.count_at(-1)
        return Roster(
            self.run, self.names[:count], self.images[:count], self.checksums[:count], self.classes
        )

    def clients(self, keep: float) -> list[Client]:
        """Each one's rows are those of its own site."""
        return [Client(id, np.arange(kept_count(keep, n))) for id, n in enumerate(self.images)]

    def fingerprint(self) -> int:
        founding = {key: value for key, value in asdict(self.founders()).items() if key != "joined"}
        return zlib.crc32(json.dumps(founding).encode())

    def joined_by(self, name: str, counted: Mapping[str, Any], done: int) -> "Roster":
        images = [*self.images, counted["images"]]
        checksums = [*self.checksums, counted["checksum"]]
        joined = [*self.joined, max([done, *self.joined])]
        return Roster(self.run, [*self.names, name], images, checksums, self.classes, joined)

    @classmethod
    def call(
        cls,
        link: Link,
        sites: int,
        classes: list[str] | None,
        flags: Callable[[list[str]], Layer],
        set_range: SetRange = id,
    ) -> "Roster":
        """Ask twice, as a site's splits depend on the classes of all."""
        hellos = [reply.facts for reply in link.greet(classes is None, is_founding=True)]
        given = [hello["name"] for hello in hellos]
        if len(names := in_order(given)) < len(given):
            raise UsageError(
                f"two of the sites {listed(sorted(given))} share a name: set name in --node-config"
            )
        if classes is None:
            classes = in_order(name for hello in hellos for name in hello["classes"])
        counts = _counts(link, names, partial(flags, classes), set_range)
        if len(counts) < sites:
            raise UsageError(f"only {len(counts)} of {sites} sites could start: see their logs")
        images, checksums = ([each[k] for each in counts.values()] for k in ("images", "checksum"))
        return cls(secrets.randbits(48), list(counts), images, checksums, classes)

    def counted_again(
        self, link: Link, flags: Callable[[], Layer], set_range: SetRange
    ) -> "Roster":
        counts, roster = _counts(link, self.names, flags, set_range), copy.deepcopy(self)
        for id, name in enumerate(self.names):
            if name in counts:
                roster.images[id], roster.checksums[id] = (
                    counts[name][k] for k in ("images", "checksum")
                )
        return roster

    @classmethod
    def read(cls, path: Path) -> "Roster":
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: resume a run that began on Flower") from error
        check_format(path, stored.pop("format_version", None), FORMAT_VERSION)
        return cls(**stored)

    def write(self, path: Path) -> None:
        with replacing(path) as file:
            stored = asdict(self) | {"format_version": FORMAT_VERSION}
            file.write(json.dumps(stored, indent=2).encode() + b"\n")


def _counts(
    link: Link, names: list[str], flags: Callable[[], Layer], set_range: SetRange
) -> dict[str, dict[str, Any]]:
    """If the sites find ranges for their raw values, all count again with one that spans them."""
    replies = link.ask(COUNT, dict.fromkeys(names, Payload({"flags": flags()})))
    found = [reply.facts.get("range") for reply in replies.values()]
    if ranges := list(filter(None, found)):
        set_range(agreed := [min(r[0] for r in ranges), max(r[1] for r in ranges)])
        if found != [agreed] * len(found):
            replies = link.ask(COUNT, dict.fromkeys(names, Payload({"flags": flags()})))
    return {name: replies[name].facts for name in names if name in replies}
