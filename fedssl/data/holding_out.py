"""Decides which of a source's images train, and which are held out.

A `Listing` has the images of one split, not yet decoded. The given splits are those that the source
came with, and the others are drawn at random from its training set. A group, such as the images of
one patient, always stays in one split. A site is a client with its own images, whose splits are
drawn apart from those of other sites.
"""

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedssl.data.images import MAX_CLIENTS, UNLABELLED
from fedssl.data.sources import Listing
from fedssl.data.sources.listing import Item, name_key
from fedssl.runtime.seeding import stream


@dataclass(frozen=True)
class Splitter:
    """Draws the splits that a source lacks, and shuffles each so that any prefix is a fair sample.

    Attributes:
        shares: The share of the training set that each such split takes, in the order of drawing.
        limit: The most images that a split keeps.
        seed: Fixes the draws.
        unlabelled: The most images without a label that a split keeps.
        scores_unlabelled: Whether the validation and test sets take images without labels too.
    """

    shares: Mapping[str, float]
    limit: int | None
    seed: int
    unlabelled: int | None = None
    scores_unlabelled: bool = False

    def split(
        self,
        given: Mapping[str, Listing],
        *site: int,
        split_of_group: Mapping[int, str] | None = None,
    ) -> dict[str, Listing]:
        """Returns the given splits and those drawn from `train`, shuffled and cut to the limit.

        Args:
            given: The source's own splits.
            site: A number that gives each site other draws.
            split_of_group: The split of each group that another site has placed already.
        """
        splits = dict(given)
        for name, share in self.shares.items():
            if name not in splits:
                rng = stream(self.seed, f"hold out {name}", *site)
                labelled_only = not self.scores_unlabelled and name != "public"
                decided = {
                    group: its_split == name for group, its_split in (split_of_group or {}).items()
                }
                splits["train"], splits[name] = hold_out(
                    splits["train"], share, labelled_only, rng, decided
                )
        for name, listing in splits.items():
            order = stratified_order(listing.labels, stream(self.seed, f"order {name}", *site))
            if self.unlabelled is not None:
                is_unlabelled = listing.labels[order] == UNLABELLED
                order = order[~is_unlabelled | (is_unlabelled.cumsum() <= self.unlabelled)]
            splits[name] = listing.take(order[: self.limit])
        return splits

    def split_sites(self, given: Mapping[str, Listing], sites: Sequence[str]) -> dict[str, Listing]:
        """Returns the splits of all sites together, each site's drawn as it would be on its own.

        A site's draw depends only on the seed, its name and its own images. The exception is a
        group that several sites share: the smallest of those sites chooses its split for all.
        """
        rows = {name: rows_by_site(listing.sites, len(sites)) for name, listing in given.items()}
        # A split with images from beyond the training sites is meant to serve them all.
        outsiders = [site for site, trained in enumerate(rows["train"]) if not len(trained)]
        common = {"train"} | {name for name in given if any(len(rows[name][s]) for s in outsiders)}
        shared_groups = _groups_at_several_sites(given["train"])
        site_names = [*sites, ""]  # the last stands for the images of no site
        splits_by_site: dict[int, dict[str, Listing]] = {}
        split_of_group: dict[int, str] = {}
        for site in sorted(range(len(site_names)), key=lambda site: len(rows["train"][site])):
            at_site = {
                name: listing.take(rows[name][site])
                for name, listing in given.items()
                if len(rows[name][site]) or name in common
            }
            site_key = zlib.crc32(name_key(site_names[site]).encode(errors="replace"))
            placed_before = _groups_of(at_site["train"]) & split_of_group.keys()
            decided = {group: split_of_group[group] for group in placed_before}
            splits_by_site[site] = self.split(at_site, site_key, split_of_group=decided)
            for name, listing in splits_by_site[site].items():
                if name == "train" or name not in at_site:
                    split_of_group |= dict.fromkeys(shared_groups & _groups_of(listing), name)
        return {
            name: _interleave([splits_by_site[site][name] for site in sorted(splits_by_site)])
            for name in splits_by_site[0]
        }


def _groups_of(listing: Listing) -> set[int]:
    return set() if listing.groups is None else set(listing.groups.tolist())


def _groups_at_several_sites(listing: Listing) -> set[int]:
    if listing.groups is None or listing.sites is None:
        return set()
    pairs = np.unique(np.stack([listing.groups, listing.sites]), axis=1)
    groups, counts = np.unique(pairs[0], return_counts=True)
    return set(groups[counts > 1].tolist())


def with_groups_of_sites(splits: Mapping[str, Listing]) -> dict[str, Listing]:
    """Returns the splits with groups numbered per site, so a patient at two sites is two groups."""
    whole = joined(list(splits.values()))
    assert whole.groups is not None
    assert whole.sites is not None
    groups = np.unique(whole.groups * (MAX_CLIENTS + 1) + whole.sites + 1, return_inverse=True)[1]
    return regrouped(splits, groups)


def regrouped(splits: Mapping[str, Listing], groups: np.ndarray) -> dict[str, Listing]:
    """Returns the splits with new groups. `groups` has one per image, split after split."""
    parts = np.split(groups, np.cumsum(list(map(len, splits.values())))[:-1])
    return {
        name: replace(splits[name], groups=part) for name, part in zip(splits, parts, strict=True)
    }


def merged_groups(groups: np.ndarray, links: Iterable[tuple[int, Hashable]]) -> np.ndarray:
    """Returns each row's group, after joining the groups of rows that are linked to the same key.

    Each joined group takes the lowest of its numbers, so the others keep their order.

    Args:
        groups: The number of each row's group.
        links: Pairs of a row and a key, such as its patient's ID.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first_rows: dict[Hashable, int] = {}
    pairs = [(row, first_rows.setdefault(key, row)) for row, key in links]
    if not pairs:
        return groups
    size = int(groups.max()) + 1
    graph = coo_array((np.ones(len(pairs)), tuple(groups[np.array(pairs).T])), (size, size))
    components = connected_components(graph, directed=False)[1]
    _, lowest_group_of_component = np.unique(components, return_index=True)
    return lowest_group_of_component[components][groups]


def without_tiny_sites(
    splits: Mapping[str, Listing], sites: Sequence[str]
) -> tuple[dict[str, Listing], list[str]]:
    """Returns the splits and the names of the sites, without sites of under 2 training images.

    Such a site cannot be a client. Its held-out images stay, as images of no site.
    """
    sizes = np.array([len(rows) for rows in rows_by_site(splits["train"].sites, len(sites))])
    new_numbers = np.where(sizes >= 2, (sizes >= 2).cumsum() - 1, -1)
    kept = {
        name: replace(listing, sites=new_numbers[listing.sites]) for name, listing in splits.items()
    }
    kept["train"] = kept["train"].take(np.flatnonzero(new_numbers[splits["train"].sites] >= 0))
    return kept, [site for site, number in zip(sites, new_numbers, strict=False) if number >= 0]


def capped(listing: Listing, limit: int, sites: int | None) -> Listing:
    """Returns the first `limit` images, or that many for each site if `sites` counts them."""
    parts = [np.arange(len(listing))] if sites is None else rows_by_site(listing.sites, sites)
    return listing.take(np.sort(np.concatenate([rows[:limit] for rows in parts])))


def rows_by_site(sites: np.ndarray | None, count: int) -> list[np.ndarray]:
    """Returns the rows of each of `count` sites, and last the rows whose site is -1."""
    assert sites is not None
    places = sites % (count + 1)
    ends = np.bincount(places, minlength=count + 1).cumsum()
    return np.split(np.argsort(places, kind="stable"), ends[:-1])


def stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns a random order of the rows in which every class is spread evenly throughout."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rank_in_class = np.arange(len(labels)) - starts.repeat(counts)
    position = (rank_in_class + rng.random(len(labels))) / counts.repeat(counts)
    return by_class[np.argsort(position, kind="stable")]


def hold_out(
    listing: Listing,
    fraction: float,
    labelled_only: bool,
    rng: np.random.Generator,
    decided: Mapping[int, bool] | None = None,
) -> tuple[Listing, Listing]:
    """Returns (kept, held out), where `fraction` of the groups is held out, stratified by class.

    Each class keeps at least one group.

    Args:
        labelled_only: Whether only groups with a label may be held out.
        decided: For some groups, True if they must be held out and False if they must be kept.
    """
    decided = decided or {}
    group_of_row = np.arange(len(listing)) if listing.groups is None else listing.groups
    groups, labels = _rarest_label_by_group(listing.labels, group_of_row)
    if labelled_only:
        groups, labels = groups[labels != UNLABELLED], labels[labels != UNLABELLED]
    order = stratified_order(labels, rng)
    classes, last_from_end = np.unique(labels[order[::-1]], return_index=True)
    last_of_each_class = len(order) - 1 - last_from_end[classes != UNLABELLED]
    candidates = groups[np.delete(order, last_of_each_class)]
    undecided = candidates[~np.isin(candidates, list(decided))]
    forced = np.array([group for group, is_held in decided.items() if is_held], int)
    count = max(round(fraction * len(groups)) - int(np.isin(forced, groups).sum()), 0)
    is_held = np.isin(group_of_row, np.concatenate([forced, undecided[:count]]))
    return listing.take(np.flatnonzero(~is_held)), listing.take(np.flatnonzero(is_held))


def _rarest_label_by_group(labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct groups, and for each the rarest class among its images."""
    _, class_of_row, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    rarest_first = np.lexsort([class_sizes[class_of_row], labels == UNLABELLED])
    distinct, first_rows = np.unique(groups[rarest_first], return_index=True)
    return distinct, labels[rarest_first[first_rows]]


def joined(parts: Sequence[Listing]) -> Listing:
    """Returns one listing of all these, one after the other."""

    def column(name: str) -> np.ndarray | None:
        arrays = [getattr(part, name) for part in parts]
        return None if arrays[0] is None else np.concatenate(arrays)

    return Listing(
        items=[item for part in parts for item in part.items],
        labels=np.concatenate([part.labels for part in parts]),
        groups=column("groups"),
        sites=column("sites"),
        keys=column("keys"),
        values=column("values"),
    )


def straddling(splits: Mapping[str, Listing]) -> tuple[Item, Item] | None:
    """Returns a training image and a held-out one of the same group, if there is such a pair."""
    train = splits["train"]
    for held in (splits[name] for name in ("test", "val") if name in splits):
        _, train_rows, held_rows = np.intersect1d(train.groups, held.groups, return_indices=True)  # type: ignore[call-overload]
        if len(train_rows):
            return train.items[train_rows[0]], held.items[held_rows[0]]
    return None


def _interleave(parts: Sequence[Listing]) -> Listing:
    """Merges the listings so that each keeps its order and is spread evenly over the result."""
    positions = np.concatenate([(np.arange(len(p)) + 0.5) / max(len(p), 1) for p in parts])
    return joined(parts).take(np.argsort(positions, kind="stable"))
