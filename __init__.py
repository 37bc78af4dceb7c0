"""Installed, this folder is the package `peekaboo`, as in `from peekaboo import model, surprise`.

The files import one another by plain names, as in `import model`, so that they run from a bare
clone. In the package those names must mean `peekaboo.model` and so on, since the user may well have
a model.py too. So each of our modules, and no other, gets an `import` that puts the prefix on.
"""

import builtins
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

OURS = {"masks", "model", "train", "surprise", "probe", "stats", "common", "data", "extras"}


def import_ours_first(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    top = name.partition(".")[0]
    if level or top not in OURS:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{__name__}.{name}", fromlist=fromlist)
    return module if fromlist else importlib.import_module(f"{__name__}.{top}")


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_ours_first}
        super().exec_module(module)


class Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin and Path(spec.origin).suffix == ".py":
            spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
