"""Episodes of environments other than LeWorldModel's four. test_lewm.py has those."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import ROOT
from media import noise

from data import episodes


def write_episodes(actions, **widths):
    """Ten episodes of 32 steps, with columns of these widths and the usual bookkeeping."""
    rng = np.random.default_rng(0)
    with h5py.File("robot.h5", "w") as file:
        file["pixels"], file["goal"] = noise(320), noise(320)
        file["ep_len"], file["ep_offset"] = np.full(10, 32), 32 * np.arange(10)
        file["step_idx"], file["id"] = np.arange(320) % 32, np.arange(320)
        file["env_name"], file["terminated"] = ["arm"] * 320, np.zeros(320, bool)
        file["reward"] = np.full(320, np.nan)
        file.create_group("notes")
        for name, width in {"action": actions, **widths}.items():
            file[name] = rng.standard_normal((320, width), np.float32)
    return Path("robot.h5")


@pytest.mark.parametrize(
    "actions, widths",
    [(7, {"state": 7}), (2, {"state": 5}), (2, {"proprio": 9}), (7, {"qpos": 7, "finger_pos": 3})],
)
def test_another_robot_keeps_the_names_of_its_columns(actions, widths, refusal):
    path = write_episodes(actions, **widths)
    first = min(episodes.listed(path))
    found = first.quantities()
    assert found.keys() - {"reward"} == widths.keys()
    with h5py.File(path) as file:
        assert all(np.array_equal(found[name], file[name][:32]) for name in widths)
    assert episodes.environment(path) == ""
    released = ROOT / "tests/reference/lewm_small"
    line = refusal("extras/lewm.py", "latents", "--data", path, "--checkpoint", released)
    assert "robot.h5: is of none of the four environments, so give --actions" in line


@pytest.mark.slow
def test_another_robot_is_probed(tiny, command):
    command("probe.py", "--data", write_episodes(7, joints=7, z=1), "--out", "out")
    results = json.loads(Path("out/probe.json").read_text())
    assert results.keys() - {"reward"} == {"joints", "column z"}
    assert results["joints"]["rows"] == results["column z"]["rows"] == 160
