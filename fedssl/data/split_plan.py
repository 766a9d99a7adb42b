"""Decides which image goes into which split: as a stored run had it, or drawn anew.

A key is the hash by which a stored split knows an image. A group, such as the images of one patient
or a set of near-copies, must not straddle training and a held-out split.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedssl.data.holding_out import (
    Splitter,
    capped,
    joined,
    straddling,
    with_groups_of_sites,
    without_tiny_sites,
)
from fedssl.data.leaks import find_copies
from fedssl.data.pixels import Pixels
from fedssl.data.sources import Hints, Listing, Source
from fedssl.data.stored_split import (
    COPIES,
    UNUSED,
    Keys,
    keys_of,
    only_with_keys,
    read_split,
    restore_splits,
    with_copies_joined,
)
from fedssl.errors import UsageError
from fedssl.runtime.text import listed
from fedssl.storage.migrations.splits import inputs_of_unstored_split

_NO_ROWS = np.zeros(0, int)


class Decoded(NamedTuple):
    """The images of a split that could be decoded, and their pixels."""

    listing: Listing
    pixels: Pixels


class SplitPlan:
    """The splits of a source, before their images are decoded.

    Args:
        source: The images, in the splits that they came in.
        splitter: Draws the splits that the source lacks.
        hints: What the user said of sites and groups.
        run: The folder of a run whose images stay in the splits that they had there.
        has_labels: Whether any training image has a label.

    Attributes:
        splits: The listings of `train`, `val`, `test` and `public`.
        keys: What a run stores to find these splits again.
        site_names: The names of the sites that have enough images to be clients.
        notes: What the user should know of the splits.
    """

    def __init__(
        self, source: Source, splitter: Splitter, hints: Hints, run: str | None, has_labels: bool
    ) -> None:
        self._source, self._splitter, self._by_site = source, splitter, hints.sites
        self._guesses_groups = not hints.group
        self._is_new, self._given = not run, _with_keys(source)
        self.notes: list[str] = []
        stored = read_split(Path(run).expanduser()) if run else {}
        self._copies = None if stored is None else stored.pop(COPIES, None)
        self._marks = hints.rules.split_entries(hints.waived)
        if self._copies is not None and self._guesses_groups:
            self._given = with_copies_joined(self._given, self._copies)
        if stored is None:
            given, splitter = inputs_of_unstored_split(source, self._given, splitter, has_labels)
            # It is placed again, to get the groups as they are known now.
            self._adopt(restore_splits(self._given, self._keys_of(self._drawn(given, splitter)))[0])
        elif stored:
            self._adopt(self._extended(stored))
        elif pair := straddling(self._with_groups_by_site(self._given)):
            raise UsageError(
                f"{pair[0]} is for training and {pair[1]} is held out, but they are of one group: "
                "put each group in one split, or change --data.group"
            )
        else:
            self._adopt(self._drawn(self._given, splitter))

    def check_copies(self, decoded: Mapping[str, Decoded]) -> bool:
        """Searches the decoded splits for near-copies, and returns whether it redrew the splits.

        A new draw keeps each set of copies in one split, and the caller must then decode again. The
        splits of a stored run never change, and neither do groups that the user chose. Copies that
        straddle those get a warning.
        """
        listings = {name: split.listing for name, split in decoded.items()}
        if not listings["train"] or not (listings["val"] or listings["test"]):
            return False
        may_change = self._guesses_groups and self._is_new
        draws_test = may_change and "test" not in self._given and bool(listings["test"])
        pixels = {name: split.pixels for name, split in decoded.items()}
        copies = find_copies(listings, pixels, always_search=draws_test)
        if may_change:
            copies.refuse_leaks(set(self._given))
        has_drawn_leak = may_change and bool(copies.leaks.keys() - self._given.keys())
        if not (has_drawn_leak or (draws_test and len(copies.pairs))):
            self.notes += [*copies.notes, *copies.warnings()]
            return False
        # Images that a limit left out were not searched, so they stay out.
        searched = np.concatenate([keys for name, keys in self.keys.items() if name != UNUSED])
        self._copies, self._given = copies.pairs, with_copies_joined(self._given, copies.pairs)
        given = only_with_keys(self._given, searched)
        self._adopt(self._drawn(given, self._splitter))
        still_leaking = {name: leak for name, leak in copies.leaks.items() if name in given}
        self.notes = [
            f"{len(copies.pairs)} images are near-copies in {len(set(copies.pairs[:, 1]))} sets, "
            "which the splits that fedssl draws keep whole. --data.group changes that.",
            *self._notes_on_sites,
            *copies.notes,
            *replace(copies, leaks=still_leaking).warnings(),
        ]
        if draws_test and not self.splits["test"]:
            self.notes.append("That leaves too few groups to hold out a test set.")
        return True

    def _drawn(self, given: Mapping[str, Listing], splitter: Splitter) -> dict[str, Listing]:
        """Returns the given splits with those that the splitter draws from them."""
        if self._by_site:
            return splitter.split_sites(given, self._source.sites)
        return splitter.split(given)

    def _extended(self, stored: Keys) -> dict[str, Listing]:
        """Returns the stored splits, with any new images drawn into them."""
        kept, new = restore_splits(self._given, stored)
        splits = {
            name: joined([kept.get(name, drawn.take(_NO_ROWS)), drawn])
            for name, drawn in self._drawn(new, self._splitter).items()
        }
        if limit := self._splitter.limit:  # which may be lower than the run's
            count = len(self._source.sites) if self._by_site else None
            splits = {name: capped(drawn, limit, count) for name, drawn in splits.items()}
        return splits

    def _keys_of(self, splits: Mapping[str, Listing]) -> Keys:
        """Returns the keys of each split's images, and of those that are in none."""
        keys = {name: listing.keys for name, listing in splits.items() if listing.keys is not None}
        all_keys = np.concatenate([np.asarray(listing.keys) for listing in self._given.values()])
        return keys | {UNUSED: np.setdiff1d(all_keys, np.concatenate([*keys.values()]))}

    def _adopt(self, splits: Mapping[str, Listing]) -> None:
        """Makes these the plan's splits, and notes tiny sites and groups that straddle them."""
        self.keys = self._keys_of(splits) | self._marks
        if self._copies is not None:
            self.keys[COPIES] = self._copies
        self.splits, self.site_names = self._with_groups_by_site(splits), list[str]()
        self._notes_on_sites = []
        if self._by_site:
            self.splits, self.site_names = without_tiny_sites(self.splits, self._source.sites)
            if tiny := sorted(set(self._source.sites) - set(self.site_names)):
                self._notes_on_sites.append(
                    f"{len(tiny)} sites have under 2 training images, and are no clients: "
                    f"{listed(tiny)}"
                )
        self.notes = list(self._notes_on_sites)
        if not self._is_new and (pair := straddling(self._with_groups_by_site(splits))):
            self.notes.append(
                f"Warning: groups straddle the split that the run keeps, as with {pair[0]} and "
                f"{pair[1]}. Its scores are too high: start a new run for true ones."
            )
        elif self._by_site and (pair := straddling(splits)):
            self.notes.append(
                f"Warning: {pair[0]} is for training and {pair[1]} is held out at another site. "
                "Their groups have one name, so scores are too high if they are one patient."
            )

    def _with_groups_by_site(self, splits: Mapping[str, Listing]) -> dict[str, Listing]:
        """Returns the splits with groups numbered per site, if the data has sites."""
        return with_groups_of_sites(splits) if self._by_site else dict(splits)


def _with_keys(source: Source) -> dict[str, Listing]:
    """Returns the source's own splits, in which each image has a key and a group."""
    keys, given, first = keys_of(source), {}, 0
    for name, listing in source.splits.items():
        groups = first + np.arange(len(listing)) if listing.groups is None else listing.groups
        given[name], first = replace(listing, groups=groups, keys=keys[name]), first + len(listing)
    return given
