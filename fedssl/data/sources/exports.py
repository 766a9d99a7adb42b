"""Reads what the labelling tools Label Studio, CVAT and Roboflow export for whole images.

A record is one row of such an export, as a dictionary from column names to values.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fedssl.data.sources.cells import as_text
from fedssl.data.sources.columns import Header, Row
from fedssl.data.sources.listing import split_named_in
from fedssl.errors import UsageError

ROBOFLOW_TABLE, CVAT_TABLE, CVAT_NO_LABEL = "_classes.csv", "annotations.xml", "no_label"

_DEEPEST_XML = 32


def paths_behind(cell: str) -> list[str]:
    """Returns the paths that a labelling tool's address may stand for, the likeliest first.

    Nothing is fetched. The list is empty if the cell is no such address.
    """
    if upload := re.search(r"(?:^|/)upload/\d+/([0-9a-f]{8}-([^/?]+))(\?.*)?$", cell):
        return [unquote(upload[1]), unquote(upload[2])]
    if address := re.search(r"/data/local-files/?\?d=(.+)|^\w{2,}://[^/]*/([^?]+)", cell):
        local = cell.partition("?d=")[2]
        parts = unquote(local or address[2]).replace("\\", "/").strip("/").split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]
    return []


def as_uploaded(name: str) -> str:
    """Returns a file's name as Label Studio stores it, which is without spaces or brackets."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))


def label_studio_records(task: dict[str, Any], place: str) -> list[dict[str, Any]]:
    """Returns a record for each annotation of a Label Studio task, or `[task]` for other JSON.

    `place` is what an error message calls the task.
    """
    if not (isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)):
        return [task]
    records = []
    try:
        for annotation in (each for each in task["annotations"] if not each.get("was_cancelled")):
            record = task["data"] | {"annotation_id": annotation.get("id"), "lead_time": None}
            for result in annotation["result"]:
                if result["type"] in ("choices", "rating", "number"):
                    record[result["from_name"]] = result["value"][result["type"]]
                elif "from_name" in result:  # such as a box, which is refused if it is predicted
                    record[result["from_name"]] = [result["value"]]
            records.append(record)
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{place} is no task of Label Studio: export it again as JSON") from error
    return records or [task["data"]]


def cvat_records(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Returns (name for messages, record) for each image of a "CVAT for images" file.

    An image's tags are its label, and their attributes are further columns.
    """
    records = []
    for image in _images_in(path):
        tags = image.findall("tag")
        record = {each.get("name", ""): each.text for each in image.findall("tag/attribute")}
        record |= {"file": image.get("name"), "label": [t.get("label") for t in tags] or None}
        if split := split_named_in(image.get("subset", "")):
            record["split"] = split
        records.append((f"image {image.get('id')} of {path}", record))
    if not any(record["label"] for _, record in records):
        raise UsageError(
            f"{path} has no image with a tag: export tags as CVAT for images, since boxes and "
            "outlines are not supported"
        )
    return records


def _images_in(path: Path) -> Iterator[Any]:
    """Yields the `image` elements of an XML file, without holding the whole file in memory."""
    from defusedxml import ElementTree

    depth = 0
    try:
        for event, element in ElementTree.iterparse(path, ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > _DEEPEST_XML:
                raise ValueError(f"it is nested over {_DEEPEST_XML} deep")
            if event == "end" and depth == 1:
                if element.tag == "image":
                    yield element
                element.clear()
    except (ElementTree.ParseError, ValueError, LookupError, OSError) as error:
        raise UsageError(f"cannot read {path} ({error}): export it again from CVAT") from error


def with_roboflow_labels(header: Header, rows: Iterator[Row]) -> tuple[Header, Iterator[Row]]:
    """Returns the table with a label column, which lists the classes where a row has a 1."""
    if "label" in header.roles:
        return header, rows
    with_label = Header([*header.names, "label"], header.table, header.delimiter)
    classes = [at for at in range(len(header.names)) if at != header.roles["image"]]
    # A class may be called site or set, and none of them is left over as a column.
    with_label.roles, with_label.others = (
        {"image": header.roles["image"], "label": len(header.names)},
        [],
    )

    def labelled(row: Row) -> Row:
        names = [header.names[at] for at in classes if row.cells[at] == "1"]
        return Row(
            row.place, with_label, [*row.cells, "" if "Unlabeled" in names else as_text(names)]
        )

    return with_label, map(labelled, rows)
