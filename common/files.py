"""Writing files so that nothing is lost or mixed."""

import hashlib
import os
from pathlib import Path
from typing import Any, BinaryIO

from common.cli import BadInput


def differences(there: dict[str, Any], here: dict[str, Any]) -> str:
    """How a file's settings differ from this command's, in words. Empty if they do not."""
    changed = [key for key in here if there.get(key) != here[key]]
    return "; ".join(f"{key}: {there.get(key)} there, {here[key]} here" for key in changed)


def claim(path: Path) -> BinaryIO:
    """Open a file to read and to add to, unless another command has it open in this way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+b")
    file.seek(0)
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        raise BadInput(
            f"{path}: another command is writing it; wait, or use another --out"
        ) from None
    return file


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:6]
