"""The versions that we promise are tested, and make builds on a Python that works."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from conftest import ROOT
from packaging.requirements import Requirement
from packaging.version import Version


def versions(lines):
    wanted = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {one.name: [Version(bound.version) for bound in one.specifier] for one in wanted}


def test_ci_installs_the_oldest_release_that_each_requirement_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    tested = [line for name in ("convert", "episodes", "videomae", "mllm") for line in extras[name]]
    oldest = (ROOT / ".ci/oldest.txt").read_text().splitlines()
    assert versions(oldest) == versions(project["dependencies"] + tested)


def old_python(path):
    """Runs -c as Python 3.9 would."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    old = "import sys; sys.version_info = (3, 9, 6)"
    Path(path).write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{old}; $2"\n')
    Path(path).chmod(0o755)
    return path


def make(python):
    shutil.copy(ROOT / "Makefile", ".")
    words = ["make", "python", f"PYTHON={python}", "VENV=.venv"]
    return subprocess.run(words, capture_output=True, text=True)


def test_make_refuses_an_old_python_before_it_builds_anything():
    done = make(old_python("./python3.9"))
    assert done.returncode and "is not Python 3.11.4 or later" in done.stdout
    assert not Path(".venv").exists()


def test_make_replaces_an_old_pythons_environment_and_keeps_a_good_one():
    old_python(".venv/bin/python")
    Path(".venv/core").touch()
    assert make(sys.executable).returncode == 0 and not Path(".venv/core").exists()
    Path(".venv/core").touch()
    assert make(old_python("./python3.9")).returncode == 0 and Path(".venv/core").exists()
