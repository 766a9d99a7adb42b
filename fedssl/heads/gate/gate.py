"""A site's half of the gate."""

import hashlib
import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.data.sources.listing import class_key
from fedssl.heads.examples import Amounts, Examples, equal_groups
from fedssl.heads.gate.jitter import jitter, turned_jitter
from fedssl.heads.gate.ledger import OWN, Intake, Ledgers
from fedssl.heads.gate.register import Cells, Columns, Register
from fedssl.heads.gate.rules import (
    CORRECTED,
    FILLED,
    JITTER_GROUPS,
    MIN_GROUPS,
    NEW,
    SLOTS,
    still_needed,
)
from fedssl.heads.queries import BadQuery, check_arguments
from fedssl.heads.settings import Outputs
from fedssl.heads.site_images import MAX_UNLABELLED, SiteImages
from fedssl.heads.sums import Sums
from fedssl.site.messages import nest, unnest

LABELS, UNLABELLED = "labels", "unlabelled"
# Each held-out split is tallied by itself, and so has a ledger of its own, under its name.
HELD_OUT = "val", "test"
KINDS = LABELS, UNLABELLED, *HELD_OUT
GATE_QUESTIONS = ("dissolve", "column_totals", "column_deviations", "admit")
_ARGUMENTS = {"joins": "KA", "means": "KA", "scales": "KA", "changed": "S"} | {
    f"{kind}/{name}": shape
    for kind in KINDS
    for name, shape in {"slots": "S", "slot": "", "images": "", "groups": ""}.items()
}
_ARGUMENTS |= {f"{split}/joins": "KA" for split in HELD_OUT}
_ARGUMENTS |= {f"{split}/changed": "S" for split in HELD_OUT}
# A site with this many new groups for each output makes an intake by itself, so that neither it
# nor the others suffer from an absence. With fewer, its own jitter would cost too much accuracy.
_OWN_INTAKE_GROUPS_PER_OUTPUT, _OWN_INTAKE_GROUPS = 20, 100
# The same, in unlabelled images for each feature.
_IMAGES_A_FEATURE = 2


class _Offer(NamedTuple):
    """What a site would add to one ledger.

    Attributes:
        is_own: Whether the new images make an intake without other sites'.
        emptied: The cells of held-out images that have lost their value.
    """

    new: Tensor
    changes: list[Cells]
    is_own: bool
    emptied: Tensor | None = None

    @property
    def waiting(self) -> int:
        """How many images are new, or have a changed label."""
        is_changed = self.changes[FILLED].is_changed | self.changes[CORRECTED].is_changed
        if self.emptied is not None:
            is_changed |= self.emptied
        return len(self.new) + int(is_changed.any(dim=1).sum())


class Step(NamedTuple):
    """One of a series of like questions, each about another head.

    Attributes:
        logits: That head's, for each image.
    """

    number: int
    logits: Tensor


class _Part(NamedTuple):
    """Some images of one intake, by their hashes and those of their groups."""

    intake: Intake
    split: str
    keys: Tensor
    group_keys: Tensor


class Gate:
    """Decides which of a site's images and labels are in its sums, and jitters their targets.

    Args:
        ledgers: Where the site of this name keeps its ledgers.
        secret: The key from which the jitter is drawn.
        company: The fewest sites whose sum the server can see. The masks enforce that number, so
            the site need not take the server's word for it.
    """

    def __init__(
        self,
        holding: SiteImages,
        outputs: Outputs,
        ledgers: Ledgers,
        site: str,
        secret: bytes,
        company: int,
    ) -> None:
        self.images, self.outputs, self.secret, self.company = holding, outputs, secret, company
        places = holding.splits["all"]
        keys, is_number = (
            _told_apart(holding.keys(places)),
            torch.tensor(outputs.numbers or [False]),
        )
        images = places, keys, holding.groups
        self.registers = {
            LABELS: Register(
                ledgers.of(site, LABELS), *images, holding.columns, is_number, company
            ),
            UNLABELLED: Register(ledgers.of(site, UNLABELLED), *images, (), is_number[:0], company),
        }
        # What this run may fit on counts as gone before it has joined, since the census must find
        # the same held-out intakes whole as the tallies do. Few validation labels are fitted too.
        may_be_fitted = torch.cat([self._fitted(), holding.splits["train"]])
        for split in HELD_OUT:
            barred = places[torch.isin(holding.groups[places], holding.groups[may_be_fitted])]
            self.registers[split] = Register(
                ledgers.of(site, split), *images, holding.columns, is_number, company, barred
            )
            may_be_fitted = torch.cat([may_be_fitted, holding.splits[split]])
        # A ledger knows a class by its name, since its number can change between runs.
        self._class_codes = torch.tensor(list(map(_code, outputs.classes)), dtype=torch.float64)
        # The column and the name of each output. All classes share one column.
        columns = list(holding.columns) * (1 if outputs.targets else len(outputs.names))
        self._outputs = list(zip(columns, map(class_key, outputs.names), strict=True))
        self._emptied = {
            split: self.registers[split].count_emptied(
                self._held_out_changes(split, places[:0])[CORRECTED]
            )
            for split in HELD_OUT
        }

    # Before the sums.

    def answer(
        self, name: str, given: Sums, terms: Sums, to_fit: Tensor, pool: Tensor | None, width: int
    ) -> Sums:
        """Answers the census, or one of `GATE_QUESTIONS`.

        Args:
            to_fit: The places of the labelled images that the site would fit on.
            pool: Those of the images that it would guess at, if the run does that.
            width: The number of features.
        """
        check_arguments(given, _ARGUMENTS, {"K": 3, "A": len(self.images.columns), "S": SLOTS})
        if name == "dissolve":
            for kind, register in self.registers.items():
                register.dissolve(given[f"{kind}/slots"])
        offers = {LABELS: self._offer_labels(to_fit), UNLABELLED: self._offer_pool(pool, width)}
        offers |= {split: self._offer_held_out(split, terms) for split in HELD_OUT}
        if name in ("census", "dissolve"):
            return self._census(offers, width)
        if name == "admit":
            self._admit(offers, given, width)
            for kind in (LABELS, *HELD_OUT) if (masks := self.images.masks) else ():
                self.registers[kind].ledger.keep_masks(masks.packed)  # type: ignore[union-attr]
            return self._kept_back(to_fit, pool, terms, width) | self._held_out_kept_back(terms)
        return self._column_sums(name, self._shared(offers[LABELS]), given)

    def fewest_of(self, places: Tensor) -> int:
        """Returns how many of these first images a limit on the labels must leave the site."""
        wanted, seen = math.ceil(MIN_GROUPS / self.company), set()
        for count, group in enumerate(self.images.groups[places].tolist(), start=1):
            seen.add(group)
            if len(seen) == wanted:
                return count
        return len(places)

    # In the sums.

    def admitted(self, split: str, terms: Sums, width: int) -> Tensor:
        """Returns the places of the images that are in this split's sums."""
        if split in HELD_OUT:
            places = self.registers[split].admitted(terms.get(f"{split}/whole"))
            labels = self.annotations(places, split)
            return places[~labels.isnan().all(dim=1) if self.outputs.targets else labels >= 0]
        if split == "train":
            return self.registers[LABELS].admitted(terms.get(f"{LABELS}/whole"))
        # Fewer images than features span a space that could meet the labels' in a single image.
        return self.registers[UNLABELLED].admitted(terms.get(f"{UNLABELLED}/whole"), width)

    def never_fitted(self, places: Tensor) -> Tensor:
        """Returns those that can be held out. A later split cannot take back what was fitted."""
        groups = self.images.groups
        return places[~torch.isin(groups[places], groups[self._fitted()])]

    def release(self, terms: Sums) -> None:
        for kind, register in self.registers.items():
            register.release(terms.get(f"{kind}/whole"))

    def annotations(self, places: Tensor, split: str = "train") -> Tensor:
        """Returns the labels as the sums have them, without the changes that are waiting."""
        register = self.registers[LABELS if split == "train" else split]
        cells = register.ledger.cells_in(register.columns)[register.entries(places)]
        if self.outputs.targets:
            return cells
        if self.outputs.has_masks:
            return cells[:, 0].nan_to_num(-1).long()
        is_class = cells == self._class_codes
        return is_class.byte().argmax(dim=1).where(is_class.any(dim=1), -1)

    def masks(self, split: str) -> dict[int, bytes]:
        """Returns the masks as the sums have them, of which some may have been corrected since."""
        return self.registers[LABELS if split == "train" else split].ledger.masks

    def held_out_weights(self, places: Tensor, split: str) -> Tensor:
        """Returns the weights that these images joined with, however they are grouped today."""
        register = self.registers[split]
        return equal_groups(register.ledger.group_keys)[register.entries(places)]

    def jittered(self, images: Examples, split: str, step: Step | None, terms: Sums) -> Examples:
        """Returns the images with the weights that they joined with, and with jittered targets."""
        register = self.registers[LABELS if split == "train" else UNLABELLED]
        ledger, entries = register.ledger, register.entries(images.images)
        intake_of, revision = ledger.intake_of[entries], int(terms.get("revision", 0))
        parts = []
        for place in intake_of.unique().tolist():
            rows = intake_of == place
            keys = ledger.keys[entries[rows]], ledger.group_keys[entries[rows]]
            parts.append((rows, _Part(ledger.intakes[place], split, *keys)))
        targets = images.targets.clone()
        for rows, part in parts:
            targets[rows] = self._filled(targets[rows], part.intake)
            for draw in range(max(map(len, self._scales(part)))):
                targets[rows] += self._noise(part, draw, size=draw)
            if step:  # like questions about different heads must not share all of their jitter
                targets[rows] += self._noise(part, (step.number, revision), step.logits[rows])

        def more_jitter(purpose: object) -> Tensor:
            noise = torch.zeros_like(targets)
            for rows, part in parts:
                noise[rows] = self._noise(part, ("more", purpose, revision))
            return noise

        weights = equal_groups(ledger.group_keys)[entries]

        def jitter_field(output: int, count: int, purpose: object, amounts: Amounts) -> Tensor:
            noise = targets.new_zeros(len(targets), count)
            for rows, part in parts:
                sizes = self._scales(part)[output]
                draws = list(enumerate(sizes)) if purpose is None else [((purpose, revision), 1.0)]
                own = weights[rows] * weights.new_tensor(
                    list(map(amounts, images.images[rows].tolist()))
                )
                for draw, size in draws:
                    # Only the first draw, as a correction may have changed the class in one group.
                    size *= still_needed(own, part.group_keys) if draw == 0 else 1
                    name = ascii((split, part.intake.images, draw, *self._outputs[output], count))
                    purposes = [f"{name} {place}" for place in range(count)]
                    found = jitter(self.secret, part.keys, part.group_keys, purposes)
                    noise[rows] += found * math.sqrt(part.intake.variance) * size
            return noise

        images = images._replace(more_jitter=more_jitter, jitter_field=jitter_field)
        return images._replace(targets=targets, weights=weights)

    def blurred(self, totals: Tensor, places: Tensor, split: str) -> Tensor:
        """Returns each column's total over these held-out images, give or take two groups' worth.

        The noise is the same for as long as the images and their values are.
        """
        register = self.registers[split]
        values, entries = self.annotations(places, split), register.entries(places)
        groups = Cells(values, ~values.isnan(), register.ledger.group_keys[entries]).group_counts()
        keys, order = register.ledger.keys[entries].sort()
        contents = (keys.numpy().tobytes() + own.numpy().tobytes() for own in values[order].T)
        purposes = [hashlib.blake2b(content).hexdigest() for content in contents]
        (noise,) = jitter(self.secret, keys.new_zeros(1), keys.new_zeros(1), purposes)
        return (totals * (1 + math.sqrt(JITTER_GROUPS) * noise / groups.clamp(min=1))).abs()

    def _fitted(self) -> Tensor:
        register = self.registers[LABELS]
        return register.places[register.entries(register.places) >= 0]

    def _filled(self, targets: Tensor, intake: Intake) -> Tensor:
        """A column that the whole intake lacks stays empty, which shows nobody within it."""
        if not self.outputs.targets:
            return targets
        fills = [intake.fills.get(name, math.nan) for name in self.images.columns]
        return targets.where(~targets.isnan(), targets.new_tensor(fills))

    def _scales(self, part: _Part) -> list[list[float]]:
        """Returns, for each output, the size of each lasting draw of jitter."""
        if part.split != "train":
            return [[1.0]] * len(self._outputs)
        return [part.intake.scales.get(column, []) for column, _ in self._outputs]

    def _noise(
        self, part: _Part, draw: object, logits: Tensor | None = None, size: int = 0
    ) -> Tensor:
        """Returns one draw of jitter for these images.

        Args:
            logits: Those of a head, if the noise must change with it.
            size: The place of the lasting draw that it is as large as.
        """
        purposes = [(part.split, part.intake.images, draw, *output) for output in self._outputs]
        arguments = self.secret, part.keys, part.group_keys, purposes
        noise = jitter(*arguments) if logits is None else turned_jitter(*arguments, logits)
        sizes = [own[size] if size < len(own) else 0.0 for own in self._scales(part)]
        return noise * math.sqrt(part.intake.variance) * noise.new_tensor(sizes)

    def _cells_today(self, labelled: Tensor) -> Tensor:
        """Returns a row for each of the site's images, which is empty unless it is among these."""
        places = self.images.splits["all"]
        annotations = self.images.annotations[places]
        if self.outputs.targets:
            cells = annotations.double()
        elif self.outputs.has_masks:
            cells = annotations.double()[:, None]
        else:
            cells = self._class_codes[annotations, None]
        return cells.where(torch.isin(places, labelled)[:, None], math.nan)

    def _offer_labels(self, to_fit: Tensor) -> _Offer:
        register, splits = self.registers[LABELS], self.images.splits
        labelled = torch.cat([to_fit, splits["val"], splits["test"]])
        new = to_fit[register.entries(to_fit) < 0]
        changes = register.changes(new, self._cells_today(labelled))
        enough = max(_OWN_INTAKE_GROUPS_PER_OUTPUT * len(self.outputs.names), _OWN_INTAKE_GROUPS)
        return _Offer(
            new, changes, self.company == 1 or len(changes[NEW].groups.unique()) >= enough
        )

    def _held_out_changes(self, split: str, new: Tensor) -> list[Cells]:
        labelled = torch.cat([self.images.splits[each] for each in HELD_OUT])
        return self.registers[split].changes(new, self._cells_today(labelled))

    def _offer_held_out(self, split: str, terms: Sums) -> _Offer:
        """An image joins one held-out split at most, or their tallies could be subtracted."""
        register, splits = self.registers[split], self.images.splits
        new = splits[split][: None if _is_scored(split, terms) else 0]
        new = new[~torch.isin(new, register.barred)]
        for each in HELD_OUT:
            new = new[self.registers[each].entries(new) < 0]
        changes = self._held_out_changes(split, new)
        # A correction that is in no tally hides no other. The first census cannot know which are.
        counts = register.in_whole_intakes(terms.get(f"{split}/whole", torch.ones(SLOTS)))
        counts &= _is_scored(split, terms)
        for kind in (FILLED, CORRECTED):
            is_changed = changes[kind].is_changed & counts[:, None]
            changes[kind] = changes[kind]._replace(is_changed=is_changed)
        # A deleted label never joins, as the rest of its intake could be a single patient.
        emptied = changes[CORRECTED].emptied
        is_changed = changes[CORRECTED].is_changed & ~emptied
        changes[CORRECTED] = changes[CORRECTED]._replace(is_changed=is_changed)
        has_groups = len(changes[NEW].groups.unique()) >= _OWN_INTAKE_GROUPS
        return _Offer(new, changes, self.company == 1 or has_groups, emptied)

    def _offer_pool(self, pool: Tensor | None, width: int) -> _Offer:
        register = self.registers[UNLABELLED]
        new = register.places[:0] if pool is None else pool[register.entries(pool) < 0]
        # Each run would otherwise add another sample of a large site's images.
        known = int((register.entries(register.places) >= 0).sum())
        new = new[: max(MAX_UNLABELLED - known, 0) if known else None]
        changes = register.changes(new, torch.zeros(len(register.places), 0, dtype=torch.float64))
        has_groups = len(changes[NEW].groups.unique()) >= _OWN_INTAKE_GROUPS
        is_large = has_groups and len(new) >= _IMAGES_A_FEATURE * width
        return _Offer(new, changes, self.company == 1 or is_large)

    def _shared(self, offer: _Offer) -> list[Cells]:
        """Returns the changes that count together with the other sites'."""
        is_alone = [offer.is_own, self.company == 1, self.company == 1]
        return [
            Cells(*(part[:0] for part in cells)) if alone else cells
            for cells, alone in zip(offer.changes, is_alone, strict=True)
        ]

    def _census(self, offers: dict[str, _Offer], width: int) -> Sums:
        def touched(kind: str) -> Tensor:
            return torch.stack([cells.group_counts() for cells in self._shared(offers[kind])])

        sums = {"groups": touched(LABELS)} | {f"{s}/touched": touched(s) for s in HELD_OUT}
        sums |= {f"{split}/emptied": groups for split, groups in self._emptied.items()}
        for kind, offer in offers.items():
            groups = self._shared(offer)[NEW].groups
            new = {"new_images": len(groups), "new_groups": len(groups.unique())}
            sums |= nest(kind, self.registers[kind].census(offer.changes) | _as_sums(new))
        return sums | _as_sums({"width": width, "sites": 1})

    def _column_sums(self, name: str, changes: list[Cells], given: Sums) -> Sums:
        """Only of columns that join, since any other may hold a single patient's value."""
        if not self.outputs.targets:
            raise BadQuery("classes have no sums")
        joining = [
            cells._replace(is_changed=cells.is_changed & given["joins"][kind].bool())
            for kind, cells in enumerate(changes[:CORRECTED])
        ]
        if name == "column_totals":
            return {"totals": torch.stack([cells.totals() for cells in joining])}
        each = [cells.deviations(given["means"][kind]) for kind, cells in enumerate(joining)]
        return {"deviations": torch.stack(each)}

    def _admit(self, offers: dict[str, _Offer], given: Sums, width: int) -> None:
        tensors = given["joins"].bool(), given["means"], given["scales"]
        told = {LABELS: [Columns(*parts) for parts in zip(*tensors, strict=True)]}
        changed = {LABELS: given["changed"]}
        for split in HELD_OUT:  # their targets get no jitter, and so need no mean and no size
            joins = given.get(f"{split}/joins", torch.zeros_like(given["joins"])).bool()
            told[split] = [Columns(own, *torch.zeros(2, len(own))) for own in joins]
            changed[split] = given.get(f"{split}/changed", torch.zeros(SLOTS))
        for kind, slots in changed.items():
            if self.company == 1:
                told[kind] = list(map(Columns.of, offers[kind].changes))
            self.registers[kind].correct(offers[kind].changes, told[kind], slots)
        for kind, offer in offers.items():
            cells, intake = offer.changes[NEW], unnest(kind, given)
            images, groups = len(offer.new), len(cells.groups.unique())
            if offer.is_own:
                columns = Columns.of(cells)
                is_enough = columns.joins.any() if kind in told else images >= width
                if is_enough and groups >= MIN_GROUPS:
                    self.registers[kind].take_in(offer.new, cells, columns, OWN, images, groups)
            elif images and "slot" in intake:
                if not 0 <= intake["slot"] < SLOTS:
                    raise BadQuery("there is no such slot")
                columns = told[kind][NEW] if kind in told else Columns.of(cells)
                sizes = (int(intake[name]) for name in ("slot", "images", "groups"))
                self.registers[kind].take_in(offer.new, cells, columns, *sizes)

    def _kept_back(self, to_fit: Tensor, pool: Tensor | None, terms: Sums, width: int) -> Sums:
        offer, labels = self._offer_labels(to_fit), self.registers[LABELS]
        unlabelled = len(self._offer_pool(pool, width).new)
        if pool is not None:
            whole = terms.get(f"{UNLABELLED}/whole")
            unlabelled += self.registers[UNLABELLED].left_out(whole, width)
        return _as_sums(
            {
                "waiting": offer.waiting,
                "left_out": labels.left_out(terms.get(f"{LABELS}/whole")),
                "unlabelled_kept_back": unlabelled,
                # A change of held-out images must not draw new jitter for the same labels.
                "revision": labels.ledger.revision + self.registers[UNLABELLED].ledger.revision,
            }
        )

    def _held_out_kept_back(self, terms: Sums) -> Sums:
        counts = {}
        for split in HELD_OUT:
            left_out = self.registers[split].left_out(terms.get(f"{split}/whole"))
            counts[f"{split}/waiting"] = self._offer_held_out(split, terms).waiting
            counts[f"{split}/left_out"] = left_out if _is_scored(split, terms) else 0
        return _as_sums(counts)


def _is_scored(split: str, terms: Sums) -> bool:
    """Returns whether the run holds this split out, and does not fit on it."""
    return not (split == "val" and terms.get("with_val"))


def _as_sums(counts: dict[str, int]) -> Sums:
    return {name: torch.tensor(count, dtype=torch.float64) for name, count in counts.items()}


def _code(name: str) -> int:
    """Returns a number for a class's name, which float64 holds exactly."""
    digest = hashlib.blake2b(ascii(class_key(name)).encode(), digest_size=6).digest()
    return int.from_bytes(digest)


def _told_apart(keys: Tensor) -> Tensor:
    """Returns the keys with each further copy of an image under a key of its own."""
    seen, unique = Counter[int](), []
    for key in keys.tolist():
        unique.append(key ^ seen[key])
        seen[key] += 1
    return torch.tensor(unique, dtype=torch.int64)
