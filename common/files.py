"""Naming, locking and writing files so that nothing is lost or mixed."""

import ast
import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from common.cli import BadInput

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # what some clusters' disks answer


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """Write a file. Whatever happens, `path` then holds all of the old one or all of the new."""
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else "is the disk full?"  # torch does not say
        raise BadInput(f"{path}: not written ({cause}); any earlier one is intact") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, needed: bool = True) -> Iterator[None]:
    """Within this, no other command or thread may write `path`. The lock is a hidden file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        if needed:  # of several processes, only the one that writes takes it
            lock.acquire(timeout=0)
    except filelock.Timeout:
        raise BadInput(f"{path}: another command is writing it; wait for that to end") from None
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
    try:
        yield
    finally:
        lock.release()


def differences(there: dict[str, Any], here: dict[str, Any]) -> str:
    """How a file's settings differ from this command's, in words. Empty if they do not."""
    changed = [key for key in here if there.get(key) != here[key]]
    return "; ".join(f"{key}: {there.get(key)} there, {here[key]} here" for key in changed)


def beside(scores: Path, ending: str) -> Path:
    """The name of a file that is made from a scores file. It is never that file's own name."""
    return scores.with_name(scores.name.removesuffix(".jsonl") + ending)


def unique_stem(path: Path, *more: object) -> str:
    """A file's name, and a few letters that tell it from others of that name."""
    path = path.resolve()
    return plain(path.stem)[:40] + "-" + digest(repr([path, *more]))


def plain(text: str) -> str:
    """Any text, as a part of a file's name."""
    return re.sub(r"[^\w-]+", "_", text)


def code_digest(*paths: str) -> str:
    """A short name for what these Python files do. Comments and layout do not change it."""
    statements = []
    for path in paths:
        tree = ast.parse(Path(path).read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""  # a docstring
        statements += ast.unparse(tree).splitlines()
    # An installed copy has other imports, and versions of Python choose other quotes.
    kept = [line for line in statements if not re.match(r"\s*(import |from |\W*$)", line)]
    return digest(re.sub("['\"]", "", "\n".join(kept)), length=12)


def digest(text: str, length: int = 6) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]
