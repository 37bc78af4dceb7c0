"""The docs' Python examples run, from a clone and from the installed package."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, read_lines, save_tiny
from media import noise, write_video
from test_benchmarks import write_scene
from test_install import install

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    code
    for page in PAGES
    for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))
]


@pytest.mark.slow
@pytest.mark.parametrize("installed", [False, True])
def test_every_python_example_runs(installed, command):
    save_tiny("runs/toy/checkpoint.pt")
    write_scene("downloads/intphys/dev/O1/01")
    write_video("my_video.mp4", noise(40), fps=10)
    script, flags = "\n".join(EXAMPLES), []
    if installed:
        script = re.sub(r"(?m)^import (model|surprise)", r"from peekaboo import \1", script)
        flags = ["-E"]  # so the clone is not on the path
        install()
        Path("model.py").write_text("raise SystemExit('the wrong model')")
    words = [sys.executable, *flags, "-c", script + "\nassert curves.shape == (2, 3)"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("peekaboo stats" if installed else "python stats.py") in done.stdout
    assert len(read_lines("mine.jsonl")) == 4
    assert "1,500 pairs of toy" in command("stats.py", "toy-mine.jsonl")
    assert "position" in command("probe.py", "--latents", "latents.npz")
    assert "intphys: 2 of its 180 pairs" in command("stats.py", "mine.jsonl")


def test_the_manual_stays_short():
    assert len(PAGES) <= 1 + 10
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) <= 13_000
    assert len(PAGES[0].read_text("utf-8").splitlines()) <= 120


def test_every_page_that_the_code_names_exists():
    folders = [ROOT, ROOT / "common", ROOT / "data", ROOT / "extras"]
    sources = [source for folder in folders for source in folder.glob("*.py")]
    text = "".join(source.read_text("utf-8") for source in sources)
    named = set(re.findall(r"docs/\w+\.md", text))
    assert named and all((ROOT / name).exists() for name in named)


def test_every_link_within_the_docs_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)]*)\)", page.read_text("utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
                anchors = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in anchors, f"{page.name}: {link}"


@pytest.mark.slow
def test_the_notebook_has_no_outputs_and_its_cells_run(tmp_path):
    notebook = json.loads((ROOT / "docs/tour.ipynb").read_text(encoding="utf-8"))
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    first, *others = ("".join(cell["source"]) for cell in cells)
    briefly = f"STEPS, SCENES, CLIPS, RUN = 3, 15, 40, {str(tmp_path)!r}"
    done = subprocess.run(
        [sys.executable, "-E", "-c", "\n".join([first, briefly, *others])],
        cwd=ROOT / "docs",
        env=os.environ | {"MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "trained: r = " in done.stdout and "by permutation" in done.stdout
