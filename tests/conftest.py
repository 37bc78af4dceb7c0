import importlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
import torch

import model
from common import cli

ROOT = Path(__file__).parents[1]
WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(WINDOWS, reason="needs links, pipes or signals that Windows lacks")
TINY = model.Config(
    "tiny",
    24,
    1,
    2,
    predictor_heads=2,
    predictor_width=24,
    predictor_depth=1,
    patch=8,
    resolution=16,
)

os.environ["PYTHONPATH"] = (
    f"{ROOT}{os.pathsep}{ROOT / 'tests'}"  # the extras are run by their paths
)
DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # `make gpu` sets it, for test_gpu.py
if DEVICE == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # tolerances and process counts here are a CPU's
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more
torch.set_num_threads(1)
# Under nohup or in the background these are ignored, and so would be by every command of the tests.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
hypothesis.settings.register_profile(
    "quick", max_examples=30, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


class Outcome(NamedTuple):
    failure: object  # what the command passed to sys.exit
    out: str
    err: str


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda *_, **__: None
    )  # nor Apple's GPU


@pytest.fixture
def attempt(monkeypatch, capsys):
    """Run a command as `python` would, but in this process, which has imported torch already."""

    def run(script, *args):
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        failure = None
        try:
            cli.run(importlib.import_module(script.removesuffix(".py").replace("/", ".")).main)
        except SystemExit as stop:
            failure = stop.code
        said = [failure, *capsys.readouterr()]
        if WINDOWS:  # so that the tests can spell paths in one way
            said = [text.replace("\\", "/") if isinstance(text, str) else text for text in said]
        return Outcome(*said)

    return run


@pytest.fixture
def command(attempt):
    """A command that must work. Gives what it printed."""

    def run(*args):
        outcome = attempt(*args)
        assert not outcome.failure
        return outcome.out

    return run


@pytest.fixture
def refusal(attempt):
    """A command that must fail, in one line. Gives that line."""

    def run(*args):
        line = attempt(*args).failure
        assert isinstance(line, str) and line.startswith("error: ") and "\n" not in line
        return line

    return run


@pytest.fixture
def tiny():
    """A very small model for real video, where surprise.py looks by default."""
    return save_tiny(Path("runs/tiny/checkpoint.pt"))


def save_tiny(path, seed=0, **changes):
    torch.manual_seed(seed)
    model.save(model.VJEPA(replace(TINY, **{"init_std": 0.2} | changes)), Path(path))
    return Path(path)


def reference(version):
    """The recipe for weights and frames that the reference values were computed from."""
    values = json.loads((ROOT / f"tests/reference/vjepa{version}_small.json").read_text())
    rng, official = np.random.RandomState(values["seed"]), {}
    for part, shapes in values["shapes"].items():
        official[part] = {}
        for name, shape in shapes.items():
            drawn = np.zeros(shape) if "pos_embed" in name else rng.standard_normal(shape) * 0.1
            official[part][name] = torch.tensor(
                drawn + ("norm" in name and name.endswith("weight"))
            ).float()
    side = values["resolution"]
    return values, official, rng.randint(0, 256, (values["frames"], side, side, 3)).astype(np.uint8)


def write_official(version, path):
    values, official, frames = reference(version)
    torch.save(official, path)
    return values, frames


def launch(script, *args, torchrun=(), **options):
    """Start a command in a process, and a process group, of its own."""
    launcher = ["-m", "torch.distributed.run", *map(str, torchrun)] if torchrun else []
    on_the_cpu = ["--device", "cpu"] if script in ("train.py", "surprise.py") else []
    on_the_cpu = on_the_cpu if DEVICE == "cpu" else []
    words = [sys.executable, *launcher, str(ROOT / script), *map(str, args), *on_the_cpu]
    return subprocess.Popen(
        words,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def processes(count):
    return ["--nproc-per-node", count, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0",
            "--local-addr", "127.0.0.1"]  # fmt: skip


def finish(process):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    return output


def read_lines(path):
    return [json.loads(row) for row in Path(path).read_text().splitlines()]


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
