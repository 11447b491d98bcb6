"""CSV, with a row for each measurement of a cell."""

from __future__ import annotations

import csv
import io

from lora_parity.reports.facts import device_of, dtype_of
from lora_parity.reports.table import distance_of
from lora_parity.results.values import Matrix
from lora_parity.words import printable


def _text(value: object) -> str:
    """A spreadsheet takes text that starts with one of these signs for a formula."""
    text = "" if value is None else printable(value if isinstance(value, str) else str(value))
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text


def csv_report(matrix: Matrix) -> str:
    cells, checks = matrix.measurements, matrix.subject["checks"]
    packages = list(dict.fromkeys(name for cell in cells for name in cell.packages))
    axes = list(dict.fromkeys(axis for cell in cells for axis in cell.axes if "." in axis))
    columns = list(dict.fromkeys([*(f"packages.{name}" for name in packages), *axes]))
    conflicts = {cell.id for cell in matrix.cells if cell.conflicts}
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
    head = ["id", "run", "engine", "adapter", "reference", "status", "conflict", "reason", "cause"]
    tail = ["python", "model", "commit", "device", "dtype", "shims", "date", "tool"]
    writer.writerow(map(_text, [*head, *(f"checks.{name}" for name in checks), "mean_abs", "max_abs", *columns, *tail]))
    for cell in cells:
        model = cell.sources.get("model", matrix.subject["model"])
        values = cell.axes | {f"packages.{name}": version for name, version in cell.packages.items()}
        row = [
            *(cell.id, cell.label, cell.engine, cell.adapter, cell.reference, cell.status, cell.id in conflicts),
            *(cell.reason, cell.cause and cell.cause.kind),
            *(cell.checks[name].status for name in checks),
            *(distance_of(cell) or (None, None)),
            *map(values.get, columns),
            *(cell.settings["python"], model["name"], model.get("revision"), device_of(cell), dtype_of(cell)),
            *(" ".join(cell.shims), cell.date, matrix.tool),
        ]
        writer.writerow(map(_text, row))
    return output.getvalue()
