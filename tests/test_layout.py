"""Who may import what, and the installed command."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

STAGES = {"train", "surprise", "probe", "stats"}
CORE = {
    "torch",
    "numpy",
    "av",
    "scipy",
    "matplotlib",
    "tqdm",
    "model",
    "masks",
    "data",
    "common",
    *sys.stdlib_module_names,
}
FILES = [ROOT / f"{name}.py" for name in [*sorted(STAGES), "model", "masks"]] + sorted(
    ROOT.glob("data/*.py")
)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "").split(".")[0]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "optional":
            yield node.args[0].value


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_no_stage_no_extra_and_no_other_library_is_imported(path):
    allowed = CORE | ({"h5py", "hdf5plugin"} if path.name == "episodes.py" else set())
    assert set(imported(path)) <= allowed


def test_stats_starts_without_torch():
    subprocess.run(
        [sys.executable, "-c", "import stats, sys; assert 'torch' not in sys.modules"], check=True
    )


def test_a_missing_library_gets_one_line(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    Path("a.h5").touch()
    assert (
        'needs hdf5plugin; install the extra that has it, with pip install ".[episodes]"'
        in refusal("train.py", "--data", "a.h5")
    )


def test_the_launcher_knows_every_command_and_is_not_misled_by_the_users_files():
    from extras import launcher

    scripts = {
        p.stem
        for p in [*ROOT.glob("*.py"), *ROOT.glob("extras/*.py")]
        if "cli.run(" in p.read_text()
    }
    assert scripts == {*launcher.STAGES, *launcher.EXTRAS}
    shutil.copytree(
        ROOT, "peekaboo", ignore=shutil.ignore_patterns(".*", "runs", "downloads", "tests", "docs")
    )
    Path("data.py").write_text("raise SystemExit('the wrong data')")
    words = [sys.executable, "-E", "-m", "peekaboo", "stats", "gone.jsonl"]
    assert (
        "gone.jsonl: no such scores file"
        in subprocess.run(words, capture_output=True, text=True).stderr
    )
