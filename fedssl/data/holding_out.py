"""Which of a source's images train, and which are held out."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedssl.data.images import UNLABELLED
from fedssl.data.sources import Listing
from fedssl.data.sources.listing import Item, name_key
from fedssl.runtime.seeding import stream


@dataclass(frozen=True)
class Splitter:
    """Makes the splits that a source lacks, and shuffles each so that any prefix is a fair sample.

    Attributes:
        shares: The share of the training set that each such split takes, in order.
        scores_unlabelled: Whether the splits that are scored take images without labels too.
        unlabelled: The most images without a label that a split keeps.
    """

    shares: Mapping[str, float]
    limit: int | None
    seed: int
    unlabelled: int | None = None
    scores_unlabelled: bool = False

    def split(self, given: Mapping[str, Listing], *site: int) -> dict[str, Listing]:
        splits = dict(given)
        for name, share in self.shares.items():
            if name not in splits:
                rng = stream(self.seed, f"hold out {name}", *site)
                labelled_only = not self.scores_unlabelled and name != "public"
                splits["train"], splits[name] = hold_out(splits["train"], share, labelled_only, rng)
        for name, listing in splits.items():
            order = stratified_order(listing.labels, stream(self.seed, f"order {name}", *site))
            if self.unlabelled is not None:
                lacks = listing.labels[order] == UNLABELLED
                order = order[~lacks | (lacks.cumsum() <= self.unlabelled)]
            splits[name] = listing.take(order[: self.limit])
        return splits

    def split_sites(self, given: Mapping[str, Listing], sites: Sequence[str]) -> dict[str, Listing]:
        """Each site's splits follow from its name and its own images, as they would on its own."""
        rows = {name: rows_by_site(listing.sites, len(sites)) for name, listing in given.items()}
        # A split with images from beyond the training sites is meant to serve them all.
        others = [site for site, own in enumerate(rows["train"]) if not len(own)]
        common = {"train"} | {name for name in given if any(len(rows[name][s]) for s in others)}
        parts = []
        for site, title in enumerate([*sites, ""]):
            own = {k: s.take(rows[k][site]) for k, s in given.items()}
            own = {name: listing for name, listing in own.items() if listing or name in common}
            parts.append(self.split(own, zlib.crc32(name_key(title).encode(errors="replace"))))
        return {name: _interleave([part[name] for part in parts]) for name in parts[0]}


def without_tiny_sites(
    splits: Mapping[str, Listing], sites: Sequence[str]
) -> tuple[dict[str, Listing], list[str]]:
    """A site needs 2 training images to be a client. Its held-out images stay, as of no site."""
    sizes = np.array([len(rows) for rows in rows_by_site(splits["train"].sites, len(sites))])
    numbers = np.where(sizes >= 2, (sizes >= 2).cumsum() - 1, -1)
    kept = {
        name: replace(listing, sites=numbers[listing.sites]) for name, listing in splits.items()
    }
    kept["train"] = kept["train"].take(np.flatnonzero(numbers[splits["train"].sites] >= 0))
    return kept, [site for site, number in zip(sites, numbers, strict=False) if number >= 0]


def capped(listing: Listing, limit: int, sites: int | None) -> Listing:
    """Its first images, or those of each of so many sites."""
    parts = [np.arange(len(listing))] if sites is None else rows_by_site(listing.sites, sites)
    return listing.take(np.sort(np.concatenate([rows[:limit] for rows in parts])))


def rows_by_site(sites: np.ndarray | None, count: int) -> list[np.ndarray]:
    """Each site's rows, in order, and last those of no site."""
    assert sites is not None
    places = sites % (count + 1)
    ends = np.bincount(places, minlength=count + 1).cumsum()
    return np.split(np.argsort(places, kind="stable"), ends[:-1])


def stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order in which every class is spread evenly from start to end."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rank_in_class = np.arange(len(labels)) - starts.repeat(counts)
    position = (rank_in_class + rng.random(len(labels))) / counts.repeat(counts)
    return by_class[np.argsort(position, kind="stable")]


def hold_out(
    listing: Listing, fraction: float, labelled_only: bool, rng: np.random.Generator
) -> tuple[Listing, Listing]:
    """What is kept, and what is held out. Each class keeps an image."""
    groups = np.arange(len(listing)) if listing.groups is None else listing.groups
    # A group counts as of its rarest class.
    _, kinds, counts = np.unique(listing.labels, return_inverse=True, return_counts=True)
    rarest_first = np.lexsort([counts[kinds], listing.labels == UNLABELLED])
    names, first_rows = np.unique(groups[rarest_first], return_index=True)
    labels = listing.labels[rarest_first[first_rows]]
    if labelled_only:
        names, labels = names[labels != UNLABELLED], labels[labels != UNLABELLED]
    order = stratified_order(labels, rng)
    classes, from_end = np.unique(labels[order[::-1]], return_index=True)
    order = np.delete(order, len(order) - 1 - from_end[classes != UNLABELLED])
    held = np.isin(groups, names[order[: round(fraction * len(names))]])
    return listing.take(np.flatnonzero(~held)), listing.take(np.flatnonzero(held))


def joined(parts: Sequence[Listing]) -> Listing:
    columns = zip(
        *((part.labels, part.groups, part.sites, part.keys, part.values) for part in parts),
        strict=True,
    )
    labels, *more = (None if each[0] is None else np.concatenate(each) for each in columns)
    assert labels is not None
    return Listing([item for part in parts for item in part.items], labels, *more)


def straddling(splits: Mapping[str, Listing]) -> tuple[Item, Item] | None:
    """A training image and a held-out one of the same group, if there are any."""
    train = splits["train"]
    for held in (splits[name] for name in ("test", "val") if name in splits):
        _, ours, theirs = np.intersect1d(train.groups, held.groups, return_indices=True)  # type: ignore[call-overload]
        if len(ours):
            return train.items[ours[0]], held.items[theirs[0]]
    return None


def _interleave(parts: Sequence[Listing]) -> Listing:
    """One listing in which each part keeps its order, and is spread from start to end."""
    positions = np.concatenate([(np.arange(len(p)) + 0.5) / max(len(p), 1) for p in parts])
    return joined(parts).take(np.argsort(positions, kind="stable"))
