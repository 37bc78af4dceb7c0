import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from conftest import TINY, save_tiny
from hypothesis import given
from hypothesis import strategies as st

import model
import probe
from common import latents
from data import toy


@pytest.fixture
def probed(command):
    def run(**arrays):
        np.savez("latents.npz", **arrays)
        printed = command("probe.py", "--latents", "latents.npz", "--out", "out")
        assert "nan" not in printed and Path("out/probe.png").read_bytes().startswith(b"\x89PNG")
        return json.loads(Path("out/probe.json").read_text())

    return run


@pytest.mark.slow
def test_planted_signals_are_found_by_the_probes_that_should(probed):
    rng, episode = np.random.default_rng(0), np.arange(6000) // 20
    free = rng.normal(size=(6000, 4))
    z = np.c_[
        100 * free + 7, rng.normal(size=(300, 12))[episode], np.ones(6000)
    ]  # 12 name the episode
    straight = free @ rng.normal(size=(4, 2)) * [1, 1000] + 5
    found = probed(
        z=z,
        untrained=rng.normal(size=(6000, 3)),
        episode=episode,
        straight=straight,
        curved=free[:, 0] * free[:, 1],
        shuffled=rng.permutation(straight),
        by_episode=rng.normal(size=(300, 8))[episode],
    )
    assert found["straight"]["linear"] == pytest.approx({"mse": 0, "r": 1}, abs=1e-4)
    assert found["straight"]["mlp"]["r"] > 0.99 and found["curved"]["mlp"]["r"] > 0.95
    useless = [found["curved"]["linear"], *found["straight"]["untrained"].values()]
    useless += [
        found[name][kind] for name in ("shuffled", "by_episode") for kind in ("linear", "mlp")
    ]
    assert all(result["r"] < 0.2 and result["mse"] > 0.75 for result in useless)


def parts(rows):
    return probe.Splits(rows[:-200], rows[-200:-100], rows[-100:])


def test_the_linear_probe_is_least_squares_when_that_is_best():
    x = torch.randn(900, 5, generator=torch.manual_seed(0))
    y = x @ torch.randn(5, 2) + 0.01 * torch.randn(900, 2)
    expected = x[800:].numpy() @ np.linalg.lstsq(x[:700].numpy(), y[:700].numpy())[0]
    np.testing.assert_allclose(probe.linear_probe(parts(x), parts(y)).test, expected, atol=0.01)


def test_the_mlp_finds_what_a_line_finds_in_a_faint_direction():
    loud, faint = torch.randn(2, 1000, 1, generator=torch.Generator().manual_seed(0))
    x = torch.cat([loud, loud + 0.005 * faint], dim=1)
    x, y = parts(x), parts(faint)
    assert probe.mse_and_r(probe.mlp_probe(x, y, probe.linear_probe(x, y)), y.test)["r"] > 0.99


def test_units_that_seldom_fire_do_not_wreck_the_probe():
    """Each unit fires near one place, and some of those places are hardly visited."""
    rng, episode = np.random.default_rng(5), np.arange(240) // 8
    position = rng.normal(0, 0.25, (30, 2))[episode] + rng.normal(0, 0.03, (240, 2))
    distances = np.linalg.norm(position[:, None] - rng.uniform(-1, 1, (150, 2)), axis=-1)
    z = np.exp(-0.5 * (distances / 0.1) ** 2).astype(np.float32)
    assert probe.standardise(z, probe.split(episode)).validation.max() > 1000
    found, _ = probe.probe({"z": z, "episode": episode, "position": position}, "position")
    assert found["linear"]["r"] > 0.99 and found["linear"]["mse"] < 0.05


def test_an_mlp_result_says_whether_it_is_only_the_linear_one():
    z = np.random.default_rng(0).normal(size=(600, 2))
    rows = {"z": z, "episode": np.arange(600), "straight": z[:, 0], "curved": z[:, 0] * z[:, 1]}
    straight, shown = probe.probe(rows, "straight")
    assert straight["mlp"]["linear_only"] and torch.equal(shown["mlp"], shown["linear"])
    assert not probe.probe(rows, "curved")[0]["mlp"]["linear_only"]


@pytest.mark.filterwarnings("error")
def test_a_collapsed_encoder_predicts_the_mean():
    rows = {"z": np.ones((600, 3)), "episode": np.arange(600), "y": np.arange(600) % 2}
    found, _ = probe.probe(rows, "y")
    assert found["linear"] == pytest.approx({"mse": 1, "r": 0}, abs=0.05)
    assert found["mlp"]["linear_only"]


def test_the_measures_are_scipys():
    guess, truth = np.random.default_rng(0).normal(size=(2, 50, 3))
    expected = {
        "mse": np.mean((guess - truth) ** 2),
        "r": scipy.stats.pearsonr(guess, truth).statistic.mean(),
    }
    assert probe.mse_and_r(torch.tensor(guess), torch.tensor(truth)) == pytest.approx(expected)


@given(st.lists(st.integers(0, 50), min_size=3).filter(lambda names: len(set(names)) > 2))
def test_an_episode_lies_in_exactly_one_part(names):
    parts = [set(np.array(names)[rows]) for rows in probe.split(np.array(names))]
    assert all(parts) and sum(map(len, parts)) == len(set(names)) == len(set.union(*parts))


def test_scaling_is_fitted_on_the_training_part():
    train, _, test = probe.standardise(
        np.array([[1.0, 5], [3, 5], [0, 6], [12, 7]]), [[0, 1], [2], [3]]
    )
    assert (train.tolist(), test.tolist()) == ([[-1], [1]], [[10]])


def test_holes_constants_and_few_episodes_are_said(probed):
    z, episode = np.random.default_rng(0).normal(size=(200, 2)), np.repeat(list("abcdefghij"), 20)
    holed = np.c_[z[:, 0], np.full(200, 0.1)]
    holed[::4] = np.nan
    found = probed(
        z=z,
        episode=episode,
        holed=holed,
        flat=np.ones(200),
        rare=np.where(episode == "a", 1, np.nan),
    )
    assert found["holed"]["linear"]["r"] == pytest.approx(1) and found["holed"]["rows"] == 150
    assert "too few episodes to trust" in found["holed"]["note"]
    assert "constant" in found["flat"]["note"] and "too few episodes" in found["rare"]["note"]


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"episode": np.zeros(9)}, "too few episodes"),
        ({"z": np.zeros(9)}, "z has the shape (9,)"),
        ({"y": np.zeros(8)}, "y has the shape (8,)"),
        ({"y": np.array(list("abcdefghi"))}, "y does not hold numbers"),
        ({"y": np.array([None] * 9)}, "plain arrays"),
        ({"z": np.zeros((9, 20_001))}, "over 20,000 columns"),
        (
            {"z": np.where(np.eye(9, k=6), np.inf, 1).astype("f2")},
            "z[0, 6] is not finite (3 in all)",
        ),
        ({"untrained": np.full((9, 2), np.nan)}, "untrained[0, 0] is not finite (18 in all)"),
        ({"y": np.r_[1:9, -np.inf]}, "y[8] is not finite (1 in all)"),
    ],
)
def test_bad_latents_get_one_line(refusal, change, cause):
    np.savez("bad.npz", **{"z": np.eye(9), "episode": np.arange(9), "y": np.arange(9)} | change)
    line = refusal("probe.py", "--latents", "bad.npz")
    assert "bad.npz" in line and cause in line


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_file_that_is_cut_short_gets_one_line(refusal, kept):
    np.savez("cut.npz", z=np.eye(9), episode=np.arange(9), y=np.arange(9))
    whole = Path("cut.npz").read_bytes()
    Path("cut.npz").write_bytes(whole[: int(kept * len(whole))])
    assert "cut.npz: not a whole .npz" in refusal("probe.py", "--latents", "cut.npz")


def test_an_error_in_the_encoder_keeps_its_traceback(attempt, monkeypatch):
    save_tiny("runs/toy/checkpoint.pt")
    monkeypatch.setattr(model, "tokenise", lambda *_: torch.ones(2) @ torch.ones(3))
    failure = attempt("probe.py", "--episodes", 3).failure
    assert "Traceback" in failure and "in encode" in failure


def test_the_toys_rows_pair_each_time_step_with_its_later_frame():
    net = model.VJEPA(TINY)
    rows = probe.represent(range(3), z=net)
    clips, truth = toy.lone_objects(range(3), 16, 16)
    assert rows["episode"].tolist() == [0] * 8 + [1] * 8 + [2] * 8
    np.testing.assert_array_equal(rows["velocity"][8:16], truth["velocity"][17:32:2])
    np.testing.assert_allclose(rows["z"][8:16], probe.encode(net, clips[1:2]), atol=1e-5)


def test_pooling_keeps_position():
    net, clips = model.VJEPA(TINY), torch.zeros(2, 2, 48, 48, 3)
    clips[0, :, :8, :8] = clips[1, :, -8:, -8:] = 255
    left, right = probe.encode(net, clips)
    assert (
        np.abs(left - right).max()
        > 0.1
        > 10 * np.abs(left.reshape(-1, 9).mean(1) - right.reshape(-1, 9).mean(1)).max()
    )


def test_the_toy_worlds_truth_is_where_the_object_is_drawn():
    clips, truth = toy.lone_objects(range(40), 16, 64)
    coloured = (clips.amax(-1) - clips.amin(-1) > 80).flatten(0, 1).numpy()
    whole = (coloured.sum(axis=(1, 2)) > 190) & (np.abs(truth["position"] - 16).max(axis=1) < 12)
    centres = [np.argwhere(mask).mean(axis=0)[::-1] / 2 + 0.25 for mask in coloured[whole]]
    assert whole.sum() > 50 and np.median(np.abs(centres - truth["position"][whole])) < 0.1


@pytest.mark.slow
def test_a_checkpoint_is_probed_beside_its_untrained_twin(command):
    save_tiny("runs/toy/checkpoint.pt", seed=1)
    assert "untrained" in command("probe.py", "--data", "toy", "--episodes", 300)
    found = json.loads(Path("runs/toy/probe-toy-300/probe.json").read_text())
    assert list(found) == ["position", "velocity"] and found["position"]["mlp"]["r"] > 0.5

    # The twin is the model that seed 0 makes. Probed in its own right, it gives the baseline.
    command(
        "probe.py", "--checkpoint", save_tiny("twin.pt", seed=0), "--episodes", 300, "--out", "t"
    )
    twin = json.loads(Path("t/probe.json").read_text())["position"]["linear"]
    assert found["position"]["untrained"]["linear"] == pytest.approx(twin)
    assert found["position"]["linear"] != pytest.approx(twin, abs=1e-3)


@pytest.mark.parametrize("edit, again", [(0, [0, 2, 3]), (0.001, [0, 1, 2, 3])])
def test_stopped_encoding_goes_on_unless_the_code_now_gives_other_numbers(edit, again):
    calls = []

    def job(number, offset):
        calls.append(number)
        if calls == [0, 1, 2]:
            raise KeyboardInterrupt
        return {"z": np.full((1, 1), number + offset)}

    def collect(offset):
        jobs = [partial(job, number, offset) for number in range(4)]
        return latents.collect(jobs, Path("out"), "episodes")

    with pytest.raises(KeyboardInterrupt):
        collect(0)
    assert collect(edit)["z"].ravel().tolist() == [number + edit for number in range(4)]
    assert calls[3:] == again and not list(Path("out").iterdir())
