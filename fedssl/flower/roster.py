"""Who takes part in a deployed run, fixed at its start and kept in its folder."""

import json
import secrets
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from fedssl.data import UNLABELLED, ImageData, ImageSet
from fedssl.data.levels import Levels
from fedssl.data.sources.listing import in_order
from fedssl.errors import UsageError, check_format
from fedssl.files import replacing
from fedssl.flower.link import Link
from fedssl.flower.wire import COUNT, Payload
from fedssl.options.layers import Layer
from fedssl.storage import FORMAT_VERSION
from fedssl.text import listed


@dataclass(frozen=True)
class Roster:
    """Client k is the site `names[k]`, in the order that a simulation gives their folders.

    Attributes:
        run: Tells this run's states from another's at the sites.
    """

    run: int
    names: list[str]
    images: list[int]
    checksums: list[int]
    classes: list[str]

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
        hellos = [reply.facts for reply in link.greet(with_classes=classes is None)]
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
        return zlib.crc32(json.dumps(asdict(self.roster)).encode())


def _blanks(sites: np.ndarray) -> ImageSet:
    pixels = torch.empty(len(sites), 3, 0, 0, dtype=torch.uint8)
    return ImageSet(pixels, torch.full((len(sites),), UNLABELLED), sites)
