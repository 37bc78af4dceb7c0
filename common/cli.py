"""What every command shares: its flags, and errors of one line."""

import argparse
import importlib
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NoReturn

INSTALLED = __name__.startswith("peekaboo.")  # as a package, and not run from a clone


class BadInput(Exception):
    """Something that the user can put right. Its message is one line: where, why and what to do."""


class Stopped(Exception):
    """The work was asked to stop, and can be resumed."""


def run(main: Callable[[], None]) -> None:
    """Run a command. Bad input ends in its one line, and an error in the code in its traceback."""
    # A pipe on Windows cannot take every letter of a file's name.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with out_of_memory("close other programs, or ask for less"):
            main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        fail("")
    except (BadInput, OSError) as error:
        fail(f"error: {error}")
    except (Stopped, KeyboardInterrupt) as stop:
        fail(f"{str(stop) or 'stopped'}; run the same command to resume")
    except Exception:
        fail(traceback.format_exc())


def fail(message: str) -> NoReturn:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        sys.exit(message or 1)
    # An orderly exit would wait for the other processes, which would wait for this one.
    with suppress(OSError):
        sys.stdout.flush()
        print(message, end="\n" if message else "", file=sys.stderr, flush=True)
    os._exit(1)


@contextmanager
def explained(pattern: str, line: str) -> Iterator[None]:
    """torch tells of a few troubles that are no fault of the code only in an error's text."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if re.search(pattern, repr(error)):
            raise BadInput(line) from error
        raise


def out_of_memory(advice: str) -> AbstractContextManager[None]:
    return explained("MemoryError|out of memory|DefaultCPUAllocator", f"out of memory; {advice}")


def one_line(error: BaseException) -> str:
    """The start of a library's message, to quote within ours."""
    return " ".join(str(error).split())[:200]


def command(module: str) -> str:
    """What this user types to run one of our modules, such as "stats" or "extras.convert"."""
    if INSTALLED:
        return f"peekaboo {module.removeprefix('extras.')}"
    return f"python -m {module}" if module.startswith("extras.") else f"python {module}.py"


class Parser(argparse.ArgumentParser):
    """A command line whose help is the script's docstring, and whose errors are one line too."""

    def __init__(self, description: str | None) -> None:
        examples = re.compile(r"python (?:-m (extras\.\w+)|(\w+)\.py)")
        description = examples.sub(lambda found: command(found[1] or found[2]), description or "")
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see --help")


def whole(least: int, most: int = 2**31) -> Callable[[str], int]:
    """The type of a flag that takes a whole number in a range."""

    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most:,}")
        return int(text)

    return number


def positive(text: str) -> float:
    """The type of a flag that takes any number above 0."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these flags that the user has set."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def optional(module: str, extra: str) -> Any:
    """Import a library that only some users need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        what = f'"peekaboo-jepa[{extra}]"' if INSTALLED else f'".[{extra}]" in peekaboo\'s folder'
        raise BadInput(
            f"this needs {error.name or module}; "
            f"install the extra that has it, with pip install {what}"
        ) from error


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
