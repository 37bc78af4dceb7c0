"""What every command shares: its flags, and errors of one line."""

import argparse
import importlib
import sys
from collections.abc import Callable
from typing import Any, NoReturn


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
        way_out = (
            f'install the extra that has it, with pip install ".[{extra}]" in peekaboo\'s folder'
        )
        raise BadInput(f"this needs {error.name or module}; {way_out}") from error


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
