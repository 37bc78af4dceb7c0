"""All that goes beyond the four stages. They work without this folder."""

import importlib
from types import ModuleType

from data import BadInput


def optional(module: str, extra: str) -> ModuleType:
    """Import a library that only some users need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BadInput(f'this needs {module}: pip install -e ".[{extra}]"') from error
