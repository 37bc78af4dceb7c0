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
    for seen, hidden in masks.draw(kind, grid, np.random.default_rng(seed)):
        assert len(seen) == len(hidden) == masks.GROUP and seen.numel() and hidden.numel()
        for a, b in zip(seen.tolist(), hidden.tolist()):
            assert len({*a, *b}) == len(a) + len(b) and {*a, *b} <= set(range(grid.size))


def test_blocks_span_time_and_the_cut_drops_late_context():
    late = []
    for seed in range(20):
        short, long = masks.draw("block", PAPER, np.random.default_rng(seed))
        assert long.seen.shape[1] < short.seen.shape[1] and long.hidden.shape[1] > 0.65 * PAPER.size
        for seen, hidden in (short, long):
            assert all(
                not {*(a % 196).tolist()} & {*(b % 196).tolist()} for a, b in zip(seen, hidden)
            )
            late += (seen.max(dim=1).values < 7 * 196).tolist()
    assert np.mean(late) == pytest.approx(0.9, abs=0.06)  # as with the official code


def test_causal_masks_never_show_the_last_four_frames():
    for seen, hidden in masks.draw("causal", PAPER, np.random.default_rng(0)):
        assert seen.max() < 6 * 196 and hidden.max() == PAPER.size - 1


def test_random_masks_hide_nine_tenths():
    [(seen, hidden)] = masks.draw("random", PAPER, np.random.default_rng(0))
    assert (seen.shape[1], hidden.shape[1]) == (157, 1411) and seen[0].tolist() != seen[1].tolist()
