"""The benchmark's contenders compute the same thing. Nothing here is timed."""

import subprocess
import sys
from argparse import Namespace
from dataclasses import replace

import pytest
import torch
from conftest import ROOT, TINY

import model
from extras import bench


def test_we_match_transformers_on_a_quadruplet_with_less_arithmetic(monkeypatch, tmp_path):
    monkeypatch.setitem(model.SIZES, "B", replace(TINY, width=48))
    args = Namespace(size="B", resolution=32, stride=16, folder=tmp_path, device=None, gpu=False)
    bench.prepare("quadruplet", args)
    played = {}
    for who in ("peekaboo", "transformers"):
        monkeypatch.setattr(bench, "mine", {})
        played[who] = bench.play("quadruplet", who, args, turn=0)
    assert played["peekaboo"]["result"] == pytest.approx(played["transformers"]["result"], abs=1e-5)

    # Each of the 4 videos has 3 windows of 5 contexts. Only a splice's middle window is new, and of
    # that only the context that reaches past the cut. So the 6 windows of the two other videos make
    # 30 predictions, and the splices 2 more.
    block = 2 * 12 * 384**2 + 4 * 32 * 384
    flop = played["peekaboo"]["rate"] * played["peekaboo"]["seconds"] * 12
    assert flop == pytest.approx(32 * 32 * 12 * block, rel=0.01)


def test_make_gpu_runs_the_checks_and_ends_in_a_table(command):
    words = ["make", "-n", "-s", "-C", ROOT, "gpu", "DEVICE=cpu", f"VENV={sys.prefix}"]
    *_, checks, benchmark = subprocess.check_output(words, text=True).splitlines()
    assert checks.startswith("TEST_DEVICE=cpu") and (ROOT / checks.split()[-1]).is_file()
    _, _, _, *flags = benchmark.split()
    flags.remove("video")  # it takes the same path as the quadruplet
    table = command("extras/bench.py", *flags, "--rounds", 1, "--stride", 16)
    rows = [line.split(" | ") for line in table.splitlines()[4:]]
    assert [row[1] for row in rows] == ["peekaboo", "transformers", "peekaboo"]
    ours, theirs = (float(row[2].split()[0]) for row in rows[:2])
    assert float(rows[1][3]) == pytest.approx(theirs / ours, rel=0.02, abs=0.01)
    assert float(rows[1][-1].strip("| ")) < 1e-5


def test_a_full_card_loses_no_finished_rows(monkeypatch, capsys):
    def contest(work, args):
        if work == "train":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return [[work, "peekaboo"]]

    monkeypatch.setattr(bench, "contest", contest)
    monkeypatch.setattr(sys, "argv", ["bench", "video", "train"])
    with pytest.raises(bench.BadInput, match="out of memory; lower --size"):
        bench.main()
    assert "| video | peekaboo |" in capsys.readouterr().out


def test_a_folder_that_is_no_checkout_is_refused(refusal):
    assert "not a checkout of vjepa2" in refusal("extras/bench.py", "video", "--official", ".")
