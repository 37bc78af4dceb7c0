import json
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
    np.testing.assert_allclose(probe.fit(parts(x), parts(y))["linear"], expected, atol=0.01)


def test_the_mlp_finds_what_a_line_finds_in_a_faint_direction():
    loud, faint = torch.randn(2, 1000, 1, generator=torch.Generator().manual_seed(0))
    x = torch.cat([loud, loud + 0.005 * faint], dim=1)
    assert probe.mse_and_r(probe.fit(parts(x), parts(faint))["mlp"], faint[900:])["r"] > 0.99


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
    holed[::4], z[1] = np.nan, np.inf
    found = probed(
        z=z,
        episode=episode,
        holed=holed,
        flat=np.ones(200),
        rare=np.where(episode == "a", 1, np.nan),
    )
    assert found["holed"]["linear"]["r"] == pytest.approx(1) and found["holed"]["rows"] == 149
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
    ],
)
def test_bad_latents_get_one_line(refusal, change, cause):
    np.savez("bad.npz", **{"z": np.eye(9), "episode": np.arange(9), "y": np.arange(9)} | change)
    line = refusal("probe.py", "--latents", "bad.npz")
    assert "bad.npz" in line and cause in line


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


def test_stopped_encoding_goes_on():
    calls = []

    def job(i):
        calls.append(i)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return {"z": np.full((1, 1), i), "episode": np.array([i]), "y": np.array([i])}

    jobs = [lambda i=i: job(i) for i in range(4)]
    with pytest.raises(KeyboardInterrupt):
        latents.collect(jobs, Path("out"), "weights")
    assert latents.collect(jobs, Path("out"), "weights")["y"].tolist() == [0, 1, 2, 3]
    assert calls == [0, 1, 2, 2, 3] and not list(Path("out").iterdir())
