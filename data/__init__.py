"""What the stages read and write, one file a job. Here: how they all refuse bad input."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NoReturn


class BadInput(Exception):
    """Something that the user can put right. The message is one line: where, why, and the way out."""


def run(main: Callable[[], None]) -> None:
    """Run a command, so that bad input ends in its one line and not in a traceback."""
    try:
        main()
    except (BadInput, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped; run the same command to go on")


class Parser(argparse.ArgumentParser):
    """A command line whose help is the script's docstring, and whose errors are one line too."""

    def __init__(self, description: str | None, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see --help")


def whole(least: int, most: int = 2**31) -> Callable[[str], int]:
    """The type of a flag that takes a whole number in a range."""

    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most:,}")
        return int(text)

    return number


def optional(module: str, extra: str) -> Any:
    """Import a library that only some users need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        way_out = f'install the extra that has it, with pip install ".[{extra}]" in peekaboo\'s folder'
        raise BadInput(f"this needs {error.name or module}; {way_out}") from error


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
        raise BadInput(f"{path}: another command is writing it; wait, or use another --out") from None
    return file


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
