"""The installed command. `peekaboo train ...` does what `python train.py ...` does in a checkout."""

import runpy
import sys
from pathlib import Path

HOME = Path(__file__).parents[1]
STAGES = ["train", "surprise", "probe", "stats"]
EXTRAS = ["convert", "figures", "lewm", "record", "videomae", "mllm", "bench"]


def main() -> None:
    name = sys.argv.pop(1) if sys.argv[1:] else ""
    if name not in STAGES + EXTRAS:
        print(f"usage: peekaboo {{{','.join(STAGES + EXTRAS)}}} ...; each has a --help")
        sys.exit(name not in ("-h", "--help"))
    sys.path.insert(0, str(HOME))  # so that a plain `import model` finds ours
    runpy.run_path(
        str(HOME / ("extras" if name in EXTRAS else "") / f"{name}.py"), run_name="__main__"
    )
