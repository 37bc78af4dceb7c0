"""The installed command: `peekaboo train ...` does what `python train.py ...` does in a clone.

In the package this file is `__main__.py`, so `torchrun -m peekaboo train` runs it too.
"""

import importlib
import sys

from common import cli

STAGES = ["train", "surprise", "probe", "stats"]
EXTRAS = ["convert", "figures", "show", "lewm", "record", "videomae", "mllm", "bench"]


def main() -> None:
    name = sys.argv.pop(1) if sys.argv[1:] else ""
    if name not in STAGES + EXTRAS:
        print(f"usage: peekaboo {{{','.join(STAGES + EXTRAS)}}} ...; each has a --help")
        sys.exit(name not in ("-h", "--help"))
    package = "peekaboo.extras" if name in EXTRAS else "peekaboo"
    sys.argv[0] = f"peekaboo {name}"
    cli.run(importlib.import_module(f"{package}.{name}").main)


if __name__ == "__main__":
    main()
