"""Tells which column of a table holds groups, such as patients, by its name and by its values.

The `labels` here are what is predicted of each image: the number of its class, the bytes of its row
of findings and numbers, or None. A column that only restates them holds no groups.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from fedssl.data.sources.cells import as_site
from fedssl.data.sources.columns import plain_name, words_in
from fedssl.data.sources.folder_roles import FEWEST_GROUPS
from fedssl.data.sources.listing import Entry, Hints, class_key

# Names of columns of groups, in order of preference. One of these holds individuals, however few.
_INDIVIDUALS = (
    *("patient", "subject", "participant", "person", "donor", "proband", "individual", "mrn"),
    *("pid", "pat", "pt", "subj", "paciente", "patienten", "medicalrecord"),
)
# These also head columns such as control and treated, or indoors and outdoors.
_OTHER_GROUPS = (
    *("case", "lesion", "slide", "scene", "group", "animal", "mouse", "specimen", "video"),
    "clip",
)
_NUMBER_WORDS = ("id", "number", "no", "nr", "num", "nummer", "code", "uid", "key")
# These may stand beside the word for an individual, as in anon_patient or subject_idx.
_IDENTITY_WORDS = {
    *_NUMBER_WORDS,
    *("identifier", "uuid", "hash", "idx", "index", "ref", "anon", "anonymous", "pseudonym"),
}
# Columns with these words repeat for other reasons.
_NOT_GROUP_WORDS = {
    *("class", "category", "label", "type", "species", "breed", "diagnosis", "dx", "finding"),
    *("age", "width", "height", "size", "weight", "score", "grade", "count", "year", "fold"),
    *("annotator", "rater", "reader", "frame", "slice", "index", "instance", "series", "icd"),
    *("subclass", "subtype", "subcategory", "genus", "variety", "caption", "description", "text"),
    *("date", "time", "timestamp", "day", "week", "month", "sex", "gender", "race", "ethnicity"),
    *("camera", "device", "scanner", "sensor", "model", "lens", "iso", "stain", "bytes"),
    *("country", "city", "region", "zip", "postal", "postcode", "license", "licence"),
}
_FEWEST_UNNAMED = 10
_CELLS_SAMPLED = 200
_YES_AND_NO = {"yes", "no", "y", "n", "true", "false"}
_DECIMAL = re.compile(r"-?\d*[.,]\d+")
_DATE = re.compile(
    r"((19|20)\d\d([-/.:]?)(0\d|1[0-2])\3[0-3]\d|\d\d?[-/.]\d\d?[-/.](19|20)\d\d)([ t].*)?"
)
# Such as KX-17, a long number, or a hash.
_CODE = re.compile(r"[^\W\d]+[-_ ]?\d[\w-]*|\d{6,}|[0-9a-f]{8}[0-9a-f-]*")


def values_in(entries: Sequence[Entry], column: str) -> list[str | None]:
    """Returns each image's value in that column, from the last table that gives it one."""
    texts = [
        next(filter(None, (row.get(column) for row in reversed(entry.rows))), None)
        for entry in entries
    ]
    keys = {text: (name := as_site(text)) and class_key(name) for text in set(texts)}
    return [keys[text] for text in texts]


def refuse_merged_cells(entries: Sequence[Entry], column: str, hints: Hints) -> None:
    """Refuses a column of groups that looks like a spreadsheet's merged cells.

    That is one in which each value occurs once, and at least a quarter of the rows are empty.
    """
    rows = list(
        {id(row): row for e in entries for row in e.rows if row.get(column) is not None}.values()
    )
    counts = Counter(row.get(column) for row in rows)
    empty = counts.pop("", 0)
    if counts and max(counts.values()) == 1 and 4 * empty >= len(rows):
        place = next(row.place for row in rows if not row.get(column))
        hints.refuse(
            f"{place} has no {column}, and each {column} is named only once, as in merged cells: "
            "fill it in on every row, or give --data.group none"
        )


def named_columns(columns: Sequence[str]) -> Iterator[str]:
    """Yields the columns whose names suggest groups, such as `patient_id`, the likeliest first."""
    plain = {plain_name(name): name for name in columns if name != "pT"}  # a tumour's stage

    def named_as(kinds: Sequence[str]) -> list[str]:
        ends = ("id", "", *_NUMBER_WORDS[1:], "name")
        spellings = (each for k in kinds for end in ends for each in (k + end, end + k))
        return [plain[spelling] for spelling in spellings if spelling in plain]

    longer = filter(_has_words_for_individual, plain.values())
    yield from dict.fromkeys([*named_as(_INDIVIDUALS), *longer, *named_as(_OTHER_GROUPS)])


def is_below_individual(column: str) -> bool:
    """Whether a column is named for something of which a patient may have several, as lesions."""
    return plain_name(column).startswith(_OTHER_GROUPS) or plain_name(column).endswith(
        _OTHER_GROUPS
    )


def _has_words_for_individual(column: str) -> bool:
    """Whether a column has a name such as `subject_idx` or `Patient Study ID`."""
    words = words_in(column)
    others = set(words) - set(_INDIVIDUALS)
    if not others or others == set(words):
        return False
    return others <= _IDENTITY_WORDS or (
        words[-1] in _NUMBER_WORDS and not others & _NOT_GROUP_WORDS
    )


def holds_groups(column: str, values: Sequence[str | None], labels: Sequence[Hashable]) -> bool:
    """Whether a column that is named like groups has values that fit, and not flags or classes.

    `values` and `labels` have one entry for each image.
    """
    distinct = set(filter(None, values))
    if len(distinct) >= FEWEST_GROUPS:
        return not restates(values, labels)
    if len(distinct) == 1:  # a small site's only patient, unless it is a word such as unknown
        return not is_below_individual(column) and any(map(str.isdigit, distinct.pop()))
    if not distinct or {value.lower() for value in distinct} <= _YES_AND_NO:
        return False
    are_coded = all(re.fullmatch(r"\D+\d+|\d{3,}", value) for value in distinct)
    if plain_name(column) in _OTHER_GROUPS:
        return are_coded and not restates(values, labels)
    # Under a bare name such as donor, 0 and 1 say whether the image is of one.
    is_flag = distinct == {"0", "1"}
    return not (is_flag and (plain_name(column) in _INDIVIDUALS or restates(values, labels)))


def may_repeat_as_groups(entries: Sequence[Entry], column: str) -> bool:
    """Whether `repeats_as_groups` may hold, by the column's name and a sample of its cells."""
    words = words_in(column)
    if _NOT_GROUP_WORDS & set(words) and "uid" not in words:
        return False
    sample = values_in(random.Random(0).sample(entries, min(len(entries), _CELLS_SAMPLED)), column)
    counts = Counter(filter(None, sample))
    has_common_value = 2 * max(counts.values(), default=0) > counts.total()
    return not (has_common_value or any(map(_DECIMAL.fullmatch, counts)))


def repeats_as_groups(
    column: str, values: Sequence[str | None], labels: Sequence[Hashable]
) -> bool:
    """Whether a column of any name has many values that each come a few times, as patients do.

    Either they look like identifiers, or images that share one nearly always share their label.
    """
    counts, words = Counter(filter(None, values)), words_in(column)
    filled = counts.total()
    is_named_as_number = bool(words) and words[-1] in _NUMBER_WORDS
    if not _FEWEST_UNNAMED <= len(counts) <= (filled - 1 if is_named_as_number else 0.8 * filled):
        return False
    if 2 * filled < len(values) or 4 * max(counts.values()) > filled or restates(values, labels):
        return False
    if any(map(_DECIMAL.fullmatch, counts)) or all(map(_DATE.fullmatch, counts)):
        return False
    are_codes = all(map(_CODE.fullmatch, counts))
    return is_named_as_number or are_codes or _decides_label(values, labels)


def restates(values: Sequence[Hashable], labels: Sequence[Hashable]) -> bool:
    """Whether `values` only repeat the classes, as no class has two different ones.

    It is False for findings and numbers, since each patient may have a row of their own.
    """
    if any(isinstance(label, bytes) for label in labels):
        return False
    pairs = {(value, label) for value, label in zip(values, labels, strict=True) if value}
    labelled = {value for value, label in pairs if label is not None}
    pairs -= {(value, None) for value in labelled}
    return len(pairs) <= len({label for _, label in pairs})


def _decides_label(values: Sequence[str | None], labels: Sequence[Hashable]) -> bool:
    """Whether images that share a value differ in label under a tenth as often as any two do."""
    pairs = [pair for pair in zip(values, labels, strict=True) if pair[0] and pair[1] is not None]

    def pairs_within(counts: Counter) -> int:
        return sum(math.comb(count, 2) for count in counts.values())

    together = pairs_within(Counter(value for value, _ in pairs))
    if together < _FEWEST_UNNAMED:
        return False
    differ_together = 1 - pairs_within(Counter(pairs)) / together
    differ_anyway = 1 - pairs_within(Counter(k for _, k in pairs)) / math.comb(len(pairs), 2)
    return 10 * differ_together < differ_anyway and differ_anyway * together >= 5
