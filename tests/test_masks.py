import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2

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


TOY = Grid(8, 3, 3)


def hidden(kind, grid, groups):
    """Many clips' targets, as (clips, time, places)."""
    rng = np.random.default_rng(0)
    maps = np.zeros((groups, masks.GROUP, grid.size), bool)
    for group in maps:
        [(context, target)] = masks.draw(kind, grid, rng)
        assert context.shape[1] + target.shape[1] == grid.size  # nothing is cut
        np.put_along_axis(group, target.numpy(), True, axis=1)
    return maps.reshape(-1, grid.time, grid.rows * grid.columns)


def reversal_p(maps):
    """Is each pattern of one place along time as common as its reverse? A chi-squared test."""
    ps = []
    for place in maps.transpose(2, 0, 1):
        bits = 2 ** np.arange(maps.shape[1])
        forward = np.bincount(place @ bits, minlength=2 * bits[-1])
        backward = np.bincount(place @ bits[::-1], minlength=2 * bits[-1])
        one_of_each = (forward > backward) & (forward + backward >= 10)
        ratios = (forward - backward)[one_of_each] ** 2 / (forward + backward)[one_of_each]
        ps.append(chi2.sf(ratios.sum(), len(ratios)))
    return min(ps) * len(ps)


@pytest.mark.parametrize("kind", ["boxes", "random"])
def test_reversing_a_clip_leaves_the_masks_distribution_as_it_was(kind):
    assert reversal_p(hidden(kind, TOY, 1000)) > 0.001


def test_boxes_with_ties_left_to_the_sort_would_fail_that_test():
    class NoTieBreak:
        uniform = np.random.default_rng(0).uniform

        def random(self, shape):
            return self.uniform(size=shape) * (len(shape) > 2)

    maps = np.zeros((1000, masks.GROUP, TOY.size), bool)
    for group in maps:
        np.put_along_axis(group, masks.boxes(TOY, NoTieBreak()).target.numpy(), True, axis=1)
    assert reversal_p(maps.reshape(-1, 8, 9)) < 1e-6


@pytest.mark.parametrize("grid", [TOY, Grid(8, 6, 6)])
def test_boxes_seldom_hide_one_side_of_a_moment(grid):
    """A mask counts even if the time step at its edge is only partly hidden."""
    maps = hidden("boxes", grid, 1000)
    times = np.arange(grid.time)
    targets = np.ma.array(np.tile(times, (len(maps), 1)), mask=~maps.any(axis=2))
    context = np.ma.array(np.tile(times, (len(maps), 1)), mask=maps.all(axis=2))
    future = targets.min(axis=1) >= context.max(axis=1)
    past = targets.max(axis=1) <= context.min(axis=1)
    assert np.mean(future | past) < 1 / 20


def test_a_toy_sees_32_tokens_and_boxes_hold_together():
    boxes, random = (hidden(kind, TOY, 20) for kind in ("boxes", "random"))
    assert {*boxes.sum(axis=(1, 2)), *random.sum(axis=(1, 2))} == {72 - 32}
    assert np.mean(boxes[:, 1:] == boxes[:, :-1]) > 0.75  # from one time step to the next
    assert np.mean(random[:, 1:] == random[:, :-1]) == pytest.approx(0.5, abs=0.02)
