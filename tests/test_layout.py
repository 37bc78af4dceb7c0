"""Who may import what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

STAGES = ["train", "surprise", "probe", "stats"]
LIBRARIES = {
    "filelock",
    "PIL",
    "torch",
    "numpy",
    "av",
    "scipy",
    "matplotlib",
    "tqdm",
    *sys.stdlib_module_names,
}
BELOW = {  # what of ours each may import
    **{f"{stage}.py": {"model", "masks", "data", "common"} for stage in STAGES},
    "model.py": {"masks", "common"},
    "masks.py": set(),
    "data/*.py": {"data", "common"},
    "common/*.py": {"common"},
}
FILES = [
    (path, allowed) for pattern, allowed in BELOW.items() for path in sorted(ROOT.glob(pattern))
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "").split(".")[0]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "optional":
            yield node.args[0].value


@pytest.mark.parametrize("path, ours", FILES, ids=[path.name for path, _ in FILES])
def test_imports_run_one_way_and_need_no_other_library(path, ours):
    optional = {"h5py", "hdf5plugin"} if path.name == "episodes.py" else set()
    assert set(imported(path)) <= LIBRARIES | ours | optional


@pytest.mark.slow
def test_stats_starts_without_torch():
    script = "import stats, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_missing_library_gets_one_line(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    Path("a.h5").touch()
    advice = 'needs hdf5plugin; install the extra that has it, with pip install ".[episodes]"'
    assert advice in refusal("train.py", "--data", "a.h5")
