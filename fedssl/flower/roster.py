"""Who takes part in a deployed run, as kept in its folder."""

import json
import secrets
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedssl.data import UNLABELLED, ImageData, ImageSet
from fedssl.data.levels import Levels
from fedssl.data.sources.listing import in_order
from fedssl.errors import UsageError
from fedssl.flower.link import Link
from fedssl.flower.records import COUNT
from fedssl.flower.wire import Payload
from fedssl.options.layers import Layer
from fedssl.runtime.files import check_format, replacing
from fedssl.runtime.text import listed
from fedssl.storage import FORMAT_VERSION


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
        set_range: Callable[[list[float]], object] = id,
    ) -> "Roster":
        """Ask twice, as a site's splits depend on the classes of all.

        If the sites find ranges for their raw values, all are asked again with one that spans them.
        """
        hellos = [reply.facts for reply in link.greet(classes is None, is_founding=True)]
        given = [hello["name"] for hello in hellos]
        if len(names := in_order(given)) < len(given):
            raise UsageError(
                f"two of the sites {listed(sorted(given))} share a name: set name in --node-config"
            )
        if classes is None:
            classes = in_order(name for hello in hellos for name in hello["classes"])
        replies = link.ask(COUNT, dict.fromkeys(names, Payload({"flags": flags(classes)})))
        found = [reply.facts.get("range") for reply in replies.values()]
        if ranges := list(filter(None, found)):
            set_range(agreed := [min(r[0] for r in ranges), max(r[1] for r in ranges)])
            if found != [agreed] * len(found):
                replies = link.ask(COUNT, dict.fromkeys(names, Payload({"flags": flags(classes)})))
        names = [name for name in names if name in replies]
        if len(names) < sites:
            raise UsageError(f"only {len(names)} of {sites} sites could start: see their logs")
        images, checksums = ([replies[n].facts[k] for n in names] for k in ("images", "checksum"))
        return cls(secrets.randbits(48), names, images, checksums, classes)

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


class RemoteData(ImageData):
    """As much of the sites' data as the server knows: how many images each has."""

    is_remote = True

    def __init__(
        self,
        roster: Roster,
        image_size: int,
        label_fraction: float,
        keep: float,
        levels: Levels | None = None,
    ) -> None:
        self.roster, self.image_size = roster, image_size
        self.levels = levels or Levels()
        self.classes, self.site_names = roster.classes, roster.names
        self.label_fraction, self.labels_by = label_fraction, "image"
        self.keep, self.keep_by, self.proxy = keep, "random", None  # which gives the same sizes
        self.notes = [f"They stay at the sites {listed(roster.names)}."]
        self.train = _blanks(np.repeat(np.arange(len(roster.names)), roster.images))
        self.val = self.test = self.public = _blanks(np.arange(0))

    def fingerprint(self) -> int:
        founding = {key: value for key, value in asdict(self.roster).items() if key != "joined"}
        return zlib.crc32(json.dumps(founding).encode())


def _blanks(sites: np.ndarray) -> ImageSet:
    pixels = torch.empty(len(sites), 3, 0, 0, dtype=torch.uint8)
    return ImageSet(pixels, torch.full((len(sites),), UNLABELLED), sites)
