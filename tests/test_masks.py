import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import masks
from masks import Grid

PAPER = Grid(8, 14, 14)


@given(
    st.sampled_from(masks.KINDS),
    st.builds(Grid, st.integers(2, 9), st.integers(1, 15), st.integers(1, 15)),
    st.integers(0, 999),
)
def test_any_grid_has_something_to_see_and_something_else_to_predict(kind, grid, seed):
    for context, target in masks.draw(kind, grid, np.random.default_rng(seed)):
        assert len(context) == len(target) == (1 if kind == "future" else masks.GROUP)
        assert context.numel() and target.numel()
        for a, b in zip(context.tolist(), target.tolist()):
            assert len({*a, *b}) == len(a) + len(b) and {*a, *b} <= set(range(grid.size))


def test_blocks_span_time_and_the_cut_drops_late_context():
    late = []
    for seed in range(20):
        short, long = masks.draw("block", PAPER, np.random.default_rng(seed))
        assert (
            long.context.shape[1] < short.context.shape[1]
            and long.target.shape[1] > 0.65 * PAPER.size
        )
        for context, target in (short, long):
            assert all(
                not {*(a % 196).tolist()} & {*(b % 196).tolist()} for a, b in zip(context, target)
            )
            late += (context.max(dim=1).values < 7 * 196).tolist()
    assert np.mean(late) == pytest.approx(0.9, abs=0.06)  # as with the official code


def test_causal_masks_never_show_the_last_four_frames():
    for context, target in masks.draw("causal", PAPER, np.random.default_rng(0)):
        assert context.max() < 6 * 196 and target.max() == PAPER.size - 1


def test_random_masks_hide_nine_tenths():
    [(context, target)] = masks.draw("random", PAPER, np.random.default_rng(0))
    assert (context.shape[1], target.shape[1]) == (157, 1411) and context[0].tolist() != context[
        1
    ].tolist()
