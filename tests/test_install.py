"""The versions that we promise are tested, and the package that is really built works."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT
from packaging.requirements import Requirement
from packaging.version import Version

from package import build_hook, launcher

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
OURS = PYPROJECT["tool"]["hatch"]["build"]["targets"]["sdist"]["only-include"]


def versions(lines):
    wanted = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {one.name: [Version(bound.version) for bound in one.specifier] for one in wanted}


def test_ci_installs_the_oldest_release_that_each_requirement_allows():
    project = PYPROJECT["project"]
    extras = project["optional-dependencies"]
    tested = [line for name in ("convert", "episodes", "videomae", "mllm") for line in extras[name]]
    oldest = (ROOT / ".ci/oldest.txt").read_text().splitlines()
    assert versions(oldest) == versions(project["dependencies"] + tested)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="only git knows which files are ours")
@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a clone")
def test_pyproject_lists_every_source_file():
    tracked = subprocess.check_output(["git", "ls-files", "*.py", ":!tests"], cwd=ROOT, text=True)
    assert set(OURS) == set(tracked.split())


def test_the_launcher_knows_every_command():
    scripts = [name for name in OURS if b"cli.run(main)" in (ROOT / name).read_bytes()]
    assert {Path(name).stem for name in scripts} == {*launcher.STAGES, *launcher.EXTRAS}


@pytest.mark.parametrize(
    "line, expected",
    [
        ("import model", "from peekaboo import model"),
        ("    import masks  # why", "    from peekaboo import masks  # why"),
        ("from common import (", "from peekaboo.common import ("),
        ("from data.toy import SIDE", "from peekaboo.data.toy import SIDE"),
        ("import dataclasses", None),
        ("from dataclasses import field", None),
        ("from scipy import stats", None),
        ("    from data that a docstring speaks of", None),
    ],
)
def test_our_imports_are_qualified_and_no_others(line, expected):
    assert build_hook.qualified(f"\n{line}\n") == f"\n{expected or line}\n"


def python(*words, **options):
    """With -E the clone is not on the path."""
    return subprocess.run([sys.executable, "-E", *words], capture_output=True, text=True, **options)


def build(kind, source=ROOT):
    """Build a wheel, an sdist or an editable wheel, by the call that pip makes."""
    script = f"import sys, hatchling.build as backend; print(backend.build_{kind}(sys.argv[1]))"
    done = python("-c", script, os.path.abspath(kind), cwd=source)
    assert done.returncode == 0, done.stderr
    return Path(kind, done.stdout.strip())


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def install():
    """Put the package into the current folder."""
    shutil.unpack_archive(build("wheel"), format="zip")


@pytest.fixture
def installed():
    """The package, beside a user's own files of our names."""
    install()
    for name in ("model", "data", "common", "train"):
        Path(f"{name}.py").write_text("MINE = True")


@pytest.mark.slow
def test_a_users_files_are_not_packaged_and_the_sdist_gives_the_same_wheel():
    theirs = ["mine.py", "data/mine.py", "extras/mine.py", "runs/mine/a.pt", "data/mine/a.mp4"]
    for name in [*OURS, "pyproject.toml", "README.md", "LICENSE", *theirs]:
        Path("clone", name).parent.mkdir(parents=True, exist_ok=True)
        Path("clone", name).write_bytes(b"" if name in theirs else (ROOT / name).read_bytes())
    wheel = contents(build("wheel", "clone"))
    with tarfile.open(build("sdist", "clone")) as sdist:
        assert not [name for name in [*sdist.getnames(), *wheel] if "mine" in name]
        sdist.extractall("unpacked", filter="data")
    assert {name.split("/")[0] for name in wheel if ".dist-info/" not in name} == {"peekaboo"}
    assert contents(build("wheel", next(Path("unpacked").iterdir()))) == wheel


@pytest.mark.slow
def test_an_editable_install_has_the_dependencies_and_no_copy_that_could_go_stale():
    wheel = contents(build("editable"))
    assert not [name for name in wheel if name.endswith((".py", "entry_points.txt"))]
    assert not any(text.strip() for name, text in wheel.items() if name.endswith(".pth"))
    assert any(b"Requires-Dist: torch" in text for text in wheel.values())


@pytest.mark.slow
def test_help_and_hints_name_the_commands_that_an_installed_user_has(installed):
    assert "    peekaboo stats runs/L/" in python("-m", "peekaboo", "stats", "--help").stdout
    refusal = python("-m", "peekaboo", "stats", "gone.jsonl").stderr
    assert "gone.jsonl: no such scores" in refusal and "`peekaboo surprise` writes" in refusal
    missing = "from peekaboo.common import cli; cli.optional('absent', 'convert')"
    assert 'pip install "peekaboo-jepa[convert]"' in python("-c", missing).stderr


@pytest.mark.slow
def test_every_command_imports_beside_the_users_files_and_claims_none_of_their_names(installed):
    script = f"""
import builtins, sys, model
import peekaboo.model
from peekaboo import {", ".join(launcher.STAGES)}
from peekaboo.extras import {", ".join(launcher.EXTRAS)}
assert not {{"data", "common", "extras", "masks", "train", "surprise"}} & sys.modules.keys()
import data
assert model.MINE and data.MINE and surprise.model is train.model is peekaboo.model
assert train.__builtins__ is vars(builtins)
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
