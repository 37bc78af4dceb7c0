"""The benchmark's contenders compute the same thing. Nothing here is timed."""

from argparse import Namespace
from dataclasses import replace

import pytest
from conftest import TINY

import model
from extras import bench


@pytest.mark.slow
def test_we_match_transformers_on_a_quadruplet_with_less_arithmetic(monkeypatch, tmp_path):
    monkeypatch.setitem(model.SIZES, "B", replace(TINY, width=48))
    args = Namespace(size="B", resolution=32, stride=16, rounds=1, device=None, gpu=False)
    args.folder = tmp_path
    bench.prepare("quadruplet", args)
    theirs, *_ = bench.play("quadruplet", "transformers", args)
    ours, *_ = bench.play("quadruplet", "peekaboo", args)
    assert ours.shape == (1, 5, 12) and ours == pytest.approx(theirs, abs=1e-5)

    # Each of the 4 videos has 3 windows of 5 contexts. Only a splice's middle window is new, and of
    # that only the context that reaches past the cut. So the 6 windows of the two other videos make
    # 30 predictions, and the splices 2 more.
    block = 2 * 12 * 384**2 + 4 * 32 * 384
    assert sum(bench.FLOP) == pytest.approx(32 * 32 * 12 * block, rel=0.01)


@pytest.mark.slow
def test_it_ends_in_a_table(command):
    flags = ["--size", "toy", "--resolution", 32, "--rounds", 1, "--stride", 16, "--device", "cpu"]
    table = command("extras/bench.py", "quadruplet", "train", *flags)
    rows = [line.split(" | ") for line in table.splitlines()[4:]]
    assert [row[1] for row in rows] == ["peekaboo", "transformers", "peekaboo"]
    ours, theirs = (float(row[2]) for row in rows[:2])
    assert float(rows[1][3]) == pytest.approx(theirs / ours, rel=0.02, abs=0.01)
    assert float(rows[1][-1].strip("| ")) < 1e-5


def test_a_full_card_loses_no_finished_rows(monkeypatch, attempt):
    def contest(work, args):
        if work == "train":
            raise bench.torch.OutOfMemoryError("CUDA out of memory")
        print(f"| {work} | peekaboo |")

    monkeypatch.setattr(bench, "contest", contest)
    failure, printed, _ = attempt("extras/bench.py", "video", "train")
    assert "out of memory; lower --size" in failure and "| video | peekaboo |" in printed


def test_a_folder_that_is_no_checkout_is_refused(refusal):
    assert "not a checkout of vjepa2" in refusal("extras/bench.py", "video", "--official", ".")
