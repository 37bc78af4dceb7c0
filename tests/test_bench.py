"""The benchmark's contenders compute the same thing. Nothing here is timed."""

from argparse import Namespace
from dataclasses import replace

import pytest
from conftest import TINY

import model
from extras import bench


def test_we_match_transformers_on_a_quadruplet_with_less_arithmetic(monkeypatch, tmp_path):
    monkeypatch.setitem(model.SIZES, "B", replace(TINY, width=48))
    args = Namespace(size="B", resolution=32, stride=16, folder=tmp_path, device=None)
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


def test_a_folder_that_is_no_checkout_is_refused(refusal):
    assert "not a checkout of vjepa2" in refusal("extras/bench.py", "video", "--official", ".")
