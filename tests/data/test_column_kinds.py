"""A column is read from all of its cells, and says how it was read."""

import csv
import json
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from babel.numbers import format_decimal
from helpers import write_classes
from hypothesis import given, settings
from hypothesis import strategies as st

from fedssl import ImageData, UsageError
from fedssl.cli import main
from fedssl.data.sources import Hints, Listing, Source
from fedssl.data.sources.targets import columns_in, with_targets
from fedssl.run.describe import describe_data
from fedssl.runtime.tables import as_csv

NAN = np.nan


def write(columns, name="table.csv", delimiter=","):
    rows = [[f"{row}.png", *cells] for row, cells in enumerate(zip(*columns.values(), strict=True))]
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for row in [["file", *columns], *rows]:
            book.active.append(row)
        book.save(name)
    else:
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows([["file", *columns], *rows])
    return Path(name)


def lay_over(tables, count, targets):
    """The images are never opened, so they need not exist."""
    source = Source({"train": Listing([f"{k}.png" for k in range(count)], np.full(count, -1))})
    return with_targets(source, tables, columns_in(targets), None, Hints())


def read(columns, targets=(), **how):
    count = len(next(iter(columns.values())))
    return lay_over([write(columns, **how)], count, targets or list(columns))


def values(source):
    return source.splits["train"].values.T


def labels(source):
    return [[*source.classes, None][label] for label in source.splits["train"].labels]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-1", "-1", ""], [1, 0, 0, NAN]),
        (["1", "-1", "0", ""], [1, NAN, 0, NAN]),
        (["1.0", "-1.0", "-1.0", "NaN"], [1, 0, 0, NAN]),
        (["x", "", "X", "?"], [1, 0, 1, NAN]),
        (["✓", "", "", ""], [1, 0, 0, 0]),
        (["x", "-", "x", ""], [1, 0, 1, NAN]),
        (["+", "-", "-", "+"], [1, 0, 0, 1]),
        (["1", "0", "-", "1"], [1, 0, NAN, 1]),
        (["Pos", "NEG", "oui", "non"], [1, 0, 1, 0]),
    ],
)
def test_each_way_to_code_a_finding(cells, expected):
    source = read({"rust": cells, "other": "1010"})
    assert source.columns == ["rust:finding", "other:finding"]
    np.testing.assert_array_equal(values(source)[0], expected)


@pytest.mark.parametrize("others", [{}, {"other": "101"}])
def test_empty_cells_beside_ones_are_refused_with_both_remedies(others):
    columns = {"rust": ["1", "", "1"], **others}
    with pytest.raises(UsageError, match=r"line 3 .* for rust.*rust:ticks.*rust:finding"):
        read(columns)
    for kind, empty in [("ticks", 0), ("finding", NAN)]:
        found = values(read(columns, [f"rust:{kind}", *others]))
        np.testing.assert_array_equal(found[0], [1, empty, 1])


def test_a_single_column_of_ticks_is_a_finding():
    assert values(read({"rust": ["x", "", "x"]})).tolist() == [[1, 0, 1]]


@pytest.mark.parametrize("as_manifest", [False, True])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["+", "-", "++", ""], ["+", "-", "++", None]),
        (["1", "-1", "1", "-1"], ["1", "-1", "1", "-1"]),
        (["-2", "-1", "0", "1"], ["-2", "-1", "0", "1"]),
        (["0", "1", "-1", "-"], ["0", "1", None, None]),
        (["cyst, benign", "cyst, malignant", "cyst", "normal"], None),
        (["hot dog", "dog", "very mild", "mild"], None),
        (["blue green", "blue", "green", "red"], None),
        (["1a", "1b", "2a", "3+"], None),
        (["20 mm", "30 mm", "20 mm", "50 mm"], None),
    ],
)
def test_classes_that_look_like_something_else(cells, expected, as_manifest):
    write_classes(Path(), 1, 4)
    table = write({"label": cells}, "class0/table.csv")
    how = {"source": table} if as_manifest else {"source": "class0", "labels": [table]}
    data = ImageData(**how, test_fraction=0, val_fraction=0)
    found = [[*data.classes, None][k] for k in data.train.labels[np.argsort(data.train.names)]]
    assert found == (expected or cells)


def test_columns_that_differ_in_a_sign_are_two():
    source = read({"ER+": "110", "ER-": "001"}, ["er+", "ER-"])
    assert values(source).tolist() == [[1, 1, 0], [0, 0, 1]]
    with pytest.raises(UsageError, match=r"'ER\+' and 'ER-', and 'ER' may be either"):
        read({"ER+": "110", "ER-": "001"}, ["ER"])
    with pytest.raises(UsageError, match="ER- is no column"):
        read({"ER+": "110"}, ["ER-"])


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["985", "1,015", "12,000"], ",", [985, 1015, 12_000]),
        (["985", "1.250", "12.000"], ";", [985, 1250, 12_000]),
        (["985", "1.250", "12.000"], ",", [985, 1250, 12_000]),
        (["1.250", "2.500", "3,5"], ";", [1250, 2500, 3.5]),
        (["1.250", "2.500", "3.125"], ",", [1.25, 2.5, 3.125]),
        (["1,250", "2,500", "3,125"], ";", [1.25, 2.5, 3.125]),
        (["1,250", "0,500", "3,125"], ",", [1.25, 0.5, 3.125]),
        (["1 250,5", "1'000", "\u22123"], ";", [1250.5, 1000, -3]),
        (["12.5%", "3 %", "0"], ",", [12.5, 3, 0]),
        (["3.1 mm", "4mm", "-"], ",", [3.1, 4, NAN]),
        (["3.1 kPa", "4 kPa", ""], ",", [3.1, 4, NAN]),
        (["1", "5", "1,5"], ";", [1, 5, 1.5]),
        (["$1,200.50", "-$3", "None"], ",", [1200.5, -3, NAN]),
        (["1e-3", "2.5E+02", "-1"], ",", [0.001, 250, -1]),
    ],
)
def test_numbers_as_people_write_them(cells, delimiter, expected):
    source = read({"size": cells}, delimiter=delimiter)
    np.testing.assert_allclose(values(source)[0], expected, rtol=1e-6)


def test_text_in_a_workbook_is_read_as_text_is():
    found = values(read({"size": ["985", "1.015", "12.000", 1.125]}, name="table.xlsx"))
    assert found.tolist() == [[985, 1015, 12_000, 1.125]]
    with pytest.raises(UsageError, match=r"may be 1\.25 or 1250"):
        read({"size": ["1.250", "2.500"]}, name="table.xlsx")


def test_another_column_tells_the_decimal_mark():
    source = read({"mass": ["1.250", "2.500"], "size": ["1,5", "2"]}, delimiter=";")
    assert values(source)[0].tolist() == [1250, 2500]


@pytest.mark.parametrize(
    ("cells", "delimiter", "message"),
    [
        (["1.250", "2.500"], ";", "line 2 .* '1.250' for size, which may be 1.25 or 1250"),
        (["1,250", "2,500"], ",", "'1,250' for size, which may be 1.25 or 1250"),
        (["3.1 mm", "2 cm"], ",", "'2 cm' for size, but another cell is '3.1 mm'"),
        (["1", "2", "1,2"], ",", "'1,2' for size, which may be one number or two findings"),
        (["12.5%", "0.125"], ",", "one unit"),
        (["1.5", "2.5", "3.5", "4.5", "<0.5"], ",", "line 6 .* '<0.5' for size"),
        (["1.5", "2.5", "3.5", "4.5", "01.05.2024"], ",", "'01.05.2024' for size"),
        (["1.5", "2.5", "-999"], ",", "line 4 .* '-999' for size, and no other value is negative"),
        ([f"remark {k}" for k in range(50)], ",", "nearly every image has another value"),
    ],
)
def test_what_is_ambiguous_is_quoted(cells, delimiter, message):
    with pytest.raises(UsageError, match=message):
        read({"size": cells}, delimiter=delimiter)


@pytest.mark.parametrize(
    ("column", "cells", "kind"),
    [
        ("label", range(18, 68), "number"),
        ("label", np.arange(1, 5.5, 0.5), "number"),
        ("label", [*range(100)] * 2, "classes"),
        ("label", [*range(7, 1000, 33)] * 5, "classes"),
        ("category_id", [*range(101, 131)] * 2, "classes"),
        ("age", [*range(30)] * 2, "number"),
        ("severity", [*range(5)] * 2, "classes"),
    ],
)
def test_numbers_that_measure_are_told_from_those_that_name(column, cells, kind):
    assert read({column: cells}).columns == [f"{column}:{kind}"]


def test_a_manifests_own_label_column_may_be_a_number_unless_classes_are_stated():
    write_classes(Path(), 1, 50)
    table = write({"label": range(18, 68)}, "class0/table.csv")
    train = ImageData(table).train
    assert train.values[:, 0].tolist() == [18 + int(Path(name).stem) for name in train.names]
    assert ImageData(table, classes=["18", "19"]).classes == ["18", "19"]


@pytest.mark.parametrize(
    "cells",
    [
        ["rust, miner", "miner", "rust", "none"],
        ["miner,rust", "Miner", "rust,", "No Finding"],
        ["['rust', 'miner']", "['miner']", '["rust"]', "[]"],
        ['{"choices": ["rust", "miner"]}', "miner", "rust", "none"],
    ],
)
def test_each_way_to_list_findings_in_a_cell(cells):
    source = read({"label": cells})
    assert [target.name.lower() for target in source.targets] == ["miner", "rust"]
    assert values(source).tolist() == [[1, 1, 0, 0], [1, 0, 1, 0]]


def test_findings_parted_by_spaces():
    table = write({"label": ["rust miner", "miner", "rust", "scab rust", "scab", "No Finding"]})
    source = lay_over([table], 6, None)
    assert [target.name for target in source.targets] == ["miner", "rust", "scab"]
    assert values(source).tolist() == [[1, 1, 0, 0, 0, 0], [1, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 0]]


def test_a_site_parts_the_findings_that_the_run_states_whichever_it_has():
    write_classes(Path(), 1, 2)
    table = write({"label": ["rust miner", "leaf rust"]}, "class0/table.csv")
    train = ImageData(table, targets=["label:findings"], classes=["miner", "rust"]).train
    assert train.values[np.argsort(train.names)].tolist() == [[1, 1], [0, 0]]


def test_classes_of_two_parts_stay_classes_beside_one_of_a_single_part():
    cells = ["cyst, benign", "cyst, malignant", "mass, benign", "mass, malignant", "normal"]
    assert labels(read({"label": cells})) == cells


def test_commas_in_the_names_of_class_folders_part_nothing():
    names = ["cyst", "cyst, benign", "mass", "mass, benign"]
    for number, name in enumerate(names):
        write_classes(Path("own"), 1, 2, seed=number).joinpath("class0").rename(f"own/{name}")
    assert ImageData("own").classes == names


def test_a_guess_that_was_escaped_for_spreadsheets_is_its_class():
    classes = ["@x", "=y", "+", "-", "'z"]
    rows = [[f"{row}.png", name, name] for row, name in enumerate(classes)]
    Path("table.csv").write_bytes(as_csv([["file", "guess", "label"], *rows]))
    assert labels(lay_over([Path("table.csv")], 5, None)) == classes


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_any_metadata_file_has_columns_to_predict(suffix):
    folder = write_classes(Path(), 1, 4) / "class0"
    records = [{"file_name": f"{k}.png", "height": k + 0.125} for k in range(4)]
    file = folder / f"metadata.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), file)
    elif suffix == "jsonl":
        file.write_text("\n".join(map(json.dumps, records)))
    else:
        file.write_bytes(as_csv([records[0], *(record.values() for record in records)]))
    train = ImageData(folder, targets=["height"]).train
    assert train.values[:, 0].tolist() == [int(Path(name).stem) + 0.125 for name in train.names]


def test_each_target_gets_a_line_that_says_how_it_was_read():
    write_classes(Path(), 1, 3)
    columns = {"rust": ["1", "-1", ""], "mass": ["985 g", "1,015 g", "12,000 g"]}
    data = ImageData(write(columns, "class0/table.csv"), targets=list(columns))
    assert list(describe_data(data, "set"))[1:3] == [
        "rust is read as a finding: 1 present and 1 absent; -1 is absent; 1 image is not assessed.",
        "mass is read as a number: 3 values from 985 to 12000; in g; '1,015 g' is 1015.",
    ]


def test_inspect_counts_each_target_in_each_split(capsys):
    write_classes(Path(), 1, 4)
    table = write({"rust": "1001", "size": ["1", "", "3", "4"]}, "class0/table.csv")
    flags = ["--data.targets=rust,size", "--data.test_fraction=0", "--traffic=false"]
    assert main(["inspect", f"--data.source={table}", "--partition=IID", *flags]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"rust 2 of 4 0 of 0 0 of 0", "size 3 values 0 values 0 values"} <= set(lines)


def test_a_folder_called_images_is_no_class_beside_a_short_table():
    write_classes(Path("set"), 1, 6).joinpath("class0").rename("set/images")
    assert ImageData("set", labels=[write({"label": "ab"})]).classes == ["a", "b"]


# Each with the delimiter that its spreadsheets use.
LOCALES = {"en_US": ",", "de_DE": ";", "fr_FR": ";", "de_CH": ";", "en_IN": ",", "sv_SE": ";"}
CODINGS = [("1", "0"), ("1", "-1"), ("yes", "no"), ("WAHR", "FALSCH"), ("x", ""), ("+", "-")]


@settings(max_examples=120)
@given(
    st.lists(st.tuples(st.integers(-(10**7), 10**7), st.booleans()), min_size=2, max_size=8),
    st.sampled_from(list(LOCALES)),
    st.sampled_from(["0.##", "#,##0.##", "#,##0.00", "0.0000"]),
    st.sampled_from(["", " mm", "%"]),
    st.sampled_from(CODINGS),
)
def test_a_table_in_any_locale_gives_its_values_back(rows, locale, pattern, unit, coding):
    rows = [(50, True), *rows]
    sizes = [format_decimal(n / 100, pattern, locale) + unit for n, _ in rows]
    columns = {"size": sizes, "rust": [coding[not has] for _, has in rows]}
    found = values(read(columns, delimiter=LOCALES[locale]))
    np.testing.assert_allclose(found, np.transpose(rows) / [[100], [1]], rtol=1e-6)


@settings(max_examples=120)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=6), st.sampled_from(list(LOCALES)))
def test_whole_thousands_are_read_rightly_or_refused(numbers, locale):
    columns = {"count": [format_decimal(number, locale=locale) for number in numbers]}
    try:
        found = values(read(columns, ["count:number"], delimiter=LOCALES[locale]))[0].tolist()
    except UsageError as error:
        is_ambiguous = max(numbers) >= 1000 and locale in ("en_US", "en_IN", "de_DE")
        found = numbers if is_ambiguous and "which may be" in str(error) else error
    assert found == numbers


@settings(max_examples=10)
@given(st.lists(st.integers(-(10**6), 10**6), min_size=1, max_size=6))
def test_a_workbooks_numbers_are_never_taken_for_thousands(numbers):
    sizes = [985, 1.125, *(number / 1000 for number in numbers)]
    found = values(read({"size": sizes}, name="table.xlsx"))[0]
    np.testing.assert_allclose(found, sizes, rtol=1e-6)
