"""The roster: which sites take part in a deployed run, as stored in its folder."""

import json
import secrets
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from fedssl.data.sources.listing import in_order
from fedssl.errors import UsageError
from fedssl.federation import Client
from fedssl.federation.subsets import kept_count
from fedssl.flower.link import Link, Needs
from fedssl.flower.records import COUNT
from fedssl.flower.spool import Spool
from fedssl.flower.terms import Terms
from fedssl.flower.wire import Payload
from fedssl.runtime.files import checked_entries, write_json
from fedssl.storage import FORMAT_VERSION

# The run's terms, with this range of raw values if one is given.
WithRange = Callable[[list[float] | None], Terms]


@dataclass(frozen=True)
class Roster:
    """The sites of a run. Client k is the site `names[k]`.

    Attributes:
        run: A random number, which tells this run's files from another's at the sites.
        names: Those that the run began with, in the order of a simulation, and then the others.
        images: How many images each site has for training; 0 under privacy, which hides that.
        checksums: Part of the fingerprint. Only `storage/migrations/splits.py` knows their meaning.
        classes: The names of the run's classes.
        joined: For each site that came later, and so stands last, the rounds done by then.
    """

    run: int
    names: list[str]
    images: list[int]
    checksums: list[int]
    classes: list[str]
    joined: list[int] = field(default_factory=list)

    def count_at(self, done: int) -> int:
        """Returns how many sites take part after `done` rounds."""
        return len(self.names) - sum(round > done for round in self.joined)

    def founders(self) -> "Roster":
        """Returns the roster of the sites that the run began with."""
        count = self.count_at(-1)
        return Roster(
            self.run, self.names[:count], self.images[:count], self.checksums[:count], self.classes
        )

    def clients(self, keep: float) -> list[Client]:
        """Returns a `Client` for each site, as large as the share `keep` of the site's images.

        The row numbers are placeholders, as the server has no images.
        """
        sizes = [kept_count(keep, images) if images else 0 for images in self.images]
        return [Client(index, np.arange(size)) for index, size in enumerate(sizes)]

    def fingerprint(self) -> int:
        """Returns a checksum of the founding sites, which a resumed run must have too."""
        founding = {key: value for key, value in asdict(self.founders()).items() if key != "joined"}
        return zlib.crc32(json.dumps(founding).encode())

    def joined_by(self, name: str, images: int, done: int) -> "Roster":
        """Returns the roster with one more site, which takes part once `done` rounds are done."""
        joined = [*self.joined, max([done, *self.joined])]
        return replace(
            self, names=[*self.names, name], images=[*self.images, images], joined=joined
        )

    @classmethod
    def call(cls, link: Link, classes: list[str], terms: WithRange) -> "Roster":
        """Returns the roster of a new run, from the sites that are online and accept its terms."""
        link.greet_founders()
        counts = count_images(link, in_order(link.online().values()), terms)
        if len(counts) < (sites := link.rules.sites):
            raise UsageError(f"only {len(counts)} of {sites} sites could start: see their logs")
        return cls(secrets.randbits(48), list(counts), list(counts.values()), [], classes)

    def counted_again(self, link: Link, terms: WithRange) -> "Roster":
        """Returns the roster with new counts of images from the sites that reply."""
        counts = dict(zip(self.names, self.images, strict=True))
        return replace(self, images=[*(counts | count_images(link, self.names, terms)).values()])

    @classmethod
    def read(cls, path: Path) -> "Roster":
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: resume a run that began on Flower") from error
        return cls(**checked_entries(path, stored, FORMAT_VERSION))

    def write(self, path: Path) -> None:
        write_json(path, asdict(self), FORMAT_VERSION, indent=2)


def count_images(link: Link, names: list[str], terms: WithRange) -> dict[str, int]:
    """Asks the sites for their numbers of images, and returns those of the sites that replied.

    `terms(None)` returns the run's terms. Sites with images of more than 8 bits also report the
    range of their raw values. `terms([low, high])` is then called with a range that spans them all,
    which sets the run's `--data.range`.
    """
    asked, replies = Payload({"terms": asdict(terms(None))}), Spool()

    def needs() -> Needs:
        missing = [name for name in names if name not in replies]
        return Needs(missing, min(link.rules.sites, len(names)) - len(replies))

    def attempt() -> bool:
        link.ask(COUNT, dict.fromkeys(needs().sites, asked), replies=replies)
        return needs().enough <= 0

    link.insist("The start", attempt, needs)
    if ranges := [
        own_range for reply in replies.values() if (own_range := reply.facts.get("range"))
    ]:
        terms([min(low for low, _ in ranges), max(high for _, high in ranges)])
    return {name: replies[name].facts.get("images", 0) for name in names if name in replies}
