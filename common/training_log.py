"""A run's log.jsonl, with a line every few steps."""

import json
from pathlib import Path
from typing import Any, BinaryIO

from common import files
from common.cli import BadInput

NAME = "log.jsonl"


def parse(row: bytes) -> dict[str, Any] | None:
    """A whole line of one of our logs, or None."""
    try:
        line = json.loads(row)
    except ValueError:
        return None
    ours = isinstance(line, dict) and {"step", "clips_per_second", "skipped_files"} <= line.keys()
    return line if ours and row.endswith(b"\n") else None


def open_at(folder: Path, step: int) -> BinaryIO:
    """Open the log to append to. Lines after `step` go, since those steps will be taken again."""
    file = files.claim(folder / NAME)
    rows = file.readlines()
    if rows and not parse(rows[0]):
        file.close()
        raise BadInput(f"{folder / NAME}: exists, and is not our log; use another --out")
    kept = 0
    for row in rows:
        line = parse(row)
        if not line or line["step"] > step:
            break
        kept += len(row)
    file.truncate(kept)
    return file


def append(file: BinaryIO, line: dict[str, Any]) -> None:
    file.write(json.dumps(line).encode() + b"\n")
    file.flush()


def had_collapsed(folder: Path, step: int | None) -> bool:
    if step is None or not (folder / NAME).is_file():
        return False
    rows = (folder / NAME).read_bytes().splitlines(keepends=True)
    lines = [line for line in map(parse, rows) if line and line["step"] <= step]
    return bool(lines and lines[-1].get("collapsed"))
