"""The Markdown and the figures of a table whose runs have ended."""

import re
from pathlib import Path
from typing import Any

from fedssl.errors import UsageError
from fedssl.options.layers import read_arguments
from fedssl.reporting.columns import Column
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.comparison_plots import compared, for_paper
from fedssl.reporting.drawing import styled
from fedssl.reporting.grouping import Names
from fedssl.reporting.pivot import brief_table, row_names
from fedssl.reporting.tables import render
from fedssl.run.building import configure, make_run
from fedssl.storage import RunRecord

# The runs of each row in each section.
Folders = dict[str, dict[str, list[Path]]]

_METRIC = "probe/accuracy"


def write_up(
    table: dict[str, Any], folders: Folders, failed: list[Path], chosen: dict[str, str], root: Path
) -> str:
    blocks = {}
    for section, rows in folders.items():
        done = {r: [RunRecord(f) for f in own if f not in failed] for r, own in rows.items()}
        if groups := {row: records for row, records in done.items() if records}:
            blocks[section] = Comparison(groups, _METRIC)
    parts = [_overview(blocks, chosen)] if blocks and chosen else []
    parts += [_section(table, section, block, root) for section, block in blocks.items()]
    if "figure" in table:
        _against_bytes(table["figure"], blocks, root / "bytes.png")
    return "\n\n".join([*parts, *(f"Failed: {folder}" for folder in failed)])


def slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9.]+", text.lower()))


def _overview(blocks: dict[str, Comparison], chosen: dict[str, str]) -> str:
    rows = {row: cells for row, *cells in brief_table(blocks)[1:]}
    for row, cells in rows.items():
        if row not in row_names(blocks):
            cells += [""] * 3
            continue
        runs = next(block.conditions[row] for block in blocks.values() if row in block.conditions)
        sent = Column.usual("total/bytes").mean(runs)
        masks = ("yes" if _takes_masks(runs[0]) else "no") if sent else ""
        cells += [f"{sent / 1e6:,.0f}" if sent else "", masks, chosen[row]]
    header = ["", *blocks, "MB", "Masks", "Chosen trial"]
    return render([header, *([row, *cells] for row, cells in rows.items())], "markdown")


def _takes_masks(run: RunRecord) -> bool:
    flags = [f"--config={run.folder.config}", "--secure_aggregation=true", "--data.limit=1000"]
    try:
        make_run(configure(read_arguments(flags)))
    except UsageError as refusal:
        if "--secure_aggregation" not in str(refusal):
            raise
        return False
    return True


def _section(table: dict[str, Any], section: str, comparison: Comparison, root: Path) -> str:
    header, *rows = comparison.table(table.get("also", []))
    if published := table.get("published", {}).get(section):
        header.append("Published, at the paper's budget")
        rows = [[*row, str(published.get(row[0], ""))] for row in rows]
    with styled():
        compared(comparison).savefig(root / f"{slug(section) or 'curves'}.png", dpi=110)
    heading = [f"## {section}"] if section else []
    return "\n\n".join([*heading, render([header, *rows], "markdown"), *comparison.notes()])


def _against_bytes(figure: dict[str, Any], blocks: dict[str, Comparison], path: Path) -> None:
    groups = {
        f"{row}, {name}": blocks[section].conditions[row]
        for row in figure["rows"]
        for section, name in figure["sections"].items()
        if section in blocks and row in blocks[section].conditions
    }
    if groups:
        comparison = Comparison(groups, _METRIC, names=Names({_METRIC: "Probe accuracy (%)"}))
        with styled():
            for_paper({"": comparison}, "bytes").savefig(path, dpi=170)
