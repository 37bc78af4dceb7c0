"""Who may import what, and the installed package."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from extras import launcher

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
    for node in ast.walk(ast.parse(path.read_text())):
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


def test_data_neither_draws_nor_takes_a_commands_flags():
    for path in ROOT.glob("data/*.py"):
        assert not re.search(r"matplotlib|\b(plots|tables)\.|Namespace", path.read_text()), path


def test_one_guarded_place_has_the_only_private_call_of_torch():
    sources = [
        *ROOT.glob("*.py"),
        *(p for f in ("data", "common", "extras") for p in ROOT.glob(f"{f}/*.py")),
    ]
    private = [
        path.name for path in sources if re.search(r"torch(\.\w+)*\._[a-zA-Z]", path.read_text())
    ]
    assert private == ["devices.py"]


def test_stats_starts_without_torch():
    script = "import stats, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_missing_library_gets_one_line(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    Path("a.h5").touch()
    advice = 'needs hdf5plugin; install the extra that has it, with pip install ".[episodes]"'
    assert advice in refusal("train.py", "--data", "a.h5")


def test_the_launcher_knows_every_command():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("extras/*.py")]
    scripts = {path.stem for path in sources if "cli.run(main)" in path.read_text()}
    assert scripts == {*launcher.STAGES, *launcher.EXTRAS}


@pytest.fixture
def installed():
    """The checkout as the package `peekaboo`, beside a user's own files of our names."""
    Path("peekaboo").symlink_to(ROOT)
    for name in ("model", "data", "common", "train"):
        Path(f"{name}.py").write_text("MINE = True")
    return lambda *words: subprocess.run(
        [sys.executable, "-E", *words], capture_output=True, text=True
    )


def test_the_command_is_not_misled_by_the_users_files(installed):
    assert "gone.jsonl: no such scores" in installed("-m", "peekaboo", "stats", "gone.jsonl").stderr


def test_help_and_hints_name_the_commands_that_an_installed_user_has(installed):
    assert "    peekaboo stats runs/L/" in installed("-m", "peekaboo", "stats", "--help").stdout
    assert "`peekaboo surprise` writes" in installed("-m", "peekaboo", "stats", "a.jsonl").stderr
    missing = "from peekaboo.common import cli; cli.optional('absent', 'convert')"
    assert 'pip install "peekaboo-jepa[convert]"' in installed("-c", missing).stderr


def test_the_package_imports_beside_the_users_files_and_claims_none_of_their_names(installed):
    script = """
import sys, model
import peekaboo.model
from peekaboo import surprise, train, probe, stats
assert not {"data", "common", "masks", "train", "surprise"} & sys.modules.keys()
import data
assert model.MINE and data.MINE and surprise.model is train.model is peekaboo.model
"""
    done = installed("-c", script)
    assert done.returncode == 0, done.stderr
