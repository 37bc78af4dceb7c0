"""How `pip install .` turns this flat folder into the package `peekaboo`.

The files import one another by plain names, as in `import model`, so that they run from a bare
clone. In the package those names must mean `peekaboo.model` and so on, since the user may well have
a model.py too. So the wheel gets copies of the files, with the prefix written into their imports.
"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OURS = "(masks|model|train|surprise|probe|stats|common|data|extras)"


def qualified(source: str) -> str:
    """Only the imports change, so a line has the same number in a traceback as in the clone."""
    source = re.sub(rf"(?m)^( *)import {OURS}\b", r"\1from peekaboo import \2", source)
    return re.sub(rf"(?m)^( *)from {OURS}\b([\w.]* import )", r"\1from peekaboo.\2\3", source)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Copies would not follow an edit, so `pip install -e .` installs the dependencies alone.
        if version == "editable":
            self.metadata.core.scripts.clear()
            return

        self.scratch = TemporaryDirectory()  # it is removed when the build ends
        package = Path(self.scratch.name)
        listed = self.build_config.build_config["targets"]["sdist"]["only-include"]
        sources = {name: name for name in listed if not name.startswith("package/")}
        sources["__main__.py"] = "package/launcher.py"
        for name, original in sources.items():
            source = Path(self.root, original).read_text(encoding="utf-8")
            copy = package / name
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(qualified(source), encoding="utf-8")
        (package / "__init__.py").touch()
        build_data["force_include"][self.scratch.name] = "peekaboo"
