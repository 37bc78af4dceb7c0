"""LeWorldModel against its authors' outputs, and their files of episodes through every stage."""

import gzip
import importlib.util
import json
import math
import os
import re
import signal
from contextlib import suppress
from dataclasses import asdict, make_dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
import scipy.stats
import torch
from conftest import ROOT, finish, launch, posix_only, read_lines, save_tiny, write_lines
from test_stats import lines

import train
from common import checkpoint, plots
from data import episodes
from extras import lewm, record

REFERENCE = ROOT / "tests/reference"
SAMPLES = sorted(path.name for path in (ROOT / "tests/episodes").glob("*.h5*"))
NEW_NAMES = {  # transformers 5's
    "encoder.encoder.layer.": "encoder.layers.",
    "attention.query": "q_proj",
    "attention.key": "k_proj",
    "attention.value": "v_proj",
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def sample(name="tworoom_swm011.h5"):
    packed, path = (ROOT / "tests/episodes" / name).read_bytes(), Path(name.removesuffix(".gz"))
    path.write_bytes(gzip.decompress(packed) if name.endswith(".gz") else packed)
    return path


@pytest.fixture
def release(monkeypatch):
    """Writes weights in the release's format, whose size then passes for the paper's."""
    small = partial(
        lewm.Config,
        resolution=28,
        width=24,
        depth=2,
        projector=48,
        predictor_depth=2,
        predictor_heads=4,
        head_width=8,
        predictor_mlp=40,
    )
    monkeypatch.setattr(lewm, "Config", small)

    def release(renames=None):
        weights = torch.load(REFERENCE / "lewm_small/weights.pt")
        for old, new in (renames or {}).items():
            weights = {key.replace(old, new): value for key, value in weights.items()}
        checkpoint.write(weights, Path("release/weights.pt"))
        return "release"

    return release


def loaded(checkpoint):
    """The model and its untrained twin."""
    args = SimpleNamespace(checkpoint=checkpoint, data=sample(), actions=None, untrained=1)
    return lewm.load(args, torch.device("cpu"))[:2]


@pytest.mark.parametrize("renames", [{}, NEW_NAMES])
def test_the_outputs_are_the_official_codes(renames, release):
    io = {
        name: torch.tensor(value)
        for name, value in np.load(REFERENCE / "lewm_small/io.npz").items()
    }
    net, _ = loaded(release(renames))
    raw = io["action"][:, :3].reshape(2, 15, 2) * net.action_std + net.action_mean
    ours = {
        "cls": net.encoder(io["pixels"].flatten(0, 1)).view(2, 4, -1),
        "emb": net.encode(io["pixels"]),
        "act_emb": net.action_encoder(io["action"]),
        "pred": net.predict(net.encode(io["pixels"])[:, :3], raw),
        "sigreg_value": lewm.sigreg(io["sigreg_z"], io["sigreg_dirs"]),
    }
    torch.testing.assert_close(
        ours, {name: io[name] for name in ours}, atol=1e-5, rtol=0, check_dtype=False
    )


def test_the_full_size_takes_exactly_the_releases_tensors():
    shapes = json.loads((REFERENCE / "lewm_release_shapes.json").read_text())
    args = SimpleNamespace(data=sample(), actions=None)
    config, weights = lewm.from_release({k: torch.zeros(s) for k, s in shapes.items()}, args)
    net = lewm.LeWM(lewm.SIZES["paper"][0])
    net.load_state_dict(weights, strict=True)
    assert len(shapes) == 303 and config == net.config
    assert sum(weight.numel() for weight in net.parameters()) == 18_034_478


def test_released_weights_of_another_size_are_refused():
    with pytest.raises(lewm.BadInput, match="lewm_small: does not fit"):
        loaded(REFERENCE / "lewm_small")


def test_sigreg_has_its_known_values_in_any_precision():
    directions = torch.nn.functional.normalize(
        torch.randn(32, 512, generator=torch.manual_seed(0)), dim=0
    )
    assert lewm.sigreg(torch.zeros(4, 128, 32).bfloat16(), directions).item() == pytest.approx(
        51.46, abs=0.01
    )
    assert lewm.sigreg(torch.randn(16, 128, 32), directions).item() == pytest.approx(1.06, abs=0.1)


def truth_in(file, environment):
    """The quantities, from other columns than the ones we read wherever a file has them twice."""
    if environment == "tworoom":
        pixels = file["pixels"][:].astype(float)
        red = (pixels[..., 0] - pixels[..., 1]).reshape(len(pixels), -1)
        y, x = np.divmod(red.argmax(axis=1), pixels.shape[2])
        return {"agent position": (np.c_[x, y] + 0.5) * 224 / pixels.shape[2]}  # the reddest pixel
    if environment == "pusht":  # its state is the agent's x and y, the block's x, y and angle, ...
        x, y, angle = file["state"][:, 2:5].T
        assert (angle >= 0).all() and (angle < 2 * np.pi).all() and min(x.min(), y.min()) > 7
        block = {"block position": np.c_[x, y], "block angle": np.c_[angle]}
        return block | {"agent position": file["proprio"][:, :2]}
    seen = file["observation"][:]
    if environment == "reacher":
        finger = file["target_pos"][:] - seen[:, 2:4]
        return {
            "joint position": seen[:, :2],
            "joint velocity": seen[:, 4:],
            "finger position": finger,
        }
    return {
        "joint position": seen[:, :6],
        "joint velocity": seen[:, 6:12],
        "effector position": seen[:, 12:15] / 10 + [0.425, 0, 0],
        "effector yaw": np.arctan2(seen[:, 16:17], seen[:, 15:16]),
        "gripper": seen[:, 17:18] / 3,
        "block position": seen[:, 19:22] / 10 + [0.425, 0, 0],
        "block quaternion": seen[:, 22:26],
        "block yaw": np.arctan2(seen[:, 27:28], seen[:, 26:27]),
    }


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_every_sample_is_read_trained_on_and_scored(name, command):
    path, environment = sample(name), name.split("_")[0]
    found = sorted(episodes.listed(path))
    with h5py.File(path) as file:
        side = file["pixels"].shape[1]
        assert np.array_equal(torch.cat([one.pixels(side) for one in found]), file["pixels"][:])
        assert np.array_equal(
            found[0].actions()[:-1], file["action"][: found[0].length - 1].astype("f4")
        )
    assert np.isnan(found[0].actions()[-1]).all() and episodes.environment(path) == environment
    with h5py.File(path) as file:
        for quantity, values in truth_in(file, environment).items():
            read = np.concatenate([one.quantities()[quantity] for one in found])
            np.testing.assert_allclose(
                read, values, atol=3 if environment == "tworoom" else 1e-4, err_msg=quantity
            )
    assert f"on {len(found)} episodes" in command(
        "train.py", "--data", path, "--steps", 1, "--batch", 2
    )
    command(
        "surprise.py", "--data", path, "--checkpoint", "runs/toy", "--scenes", 1, "--out", "s.jsonl"
    )
    assert read_lines("s.jsonl")[0]["spans"][:2] == [[0, 7], [2, 9]]


@pytest.mark.slow
def test_a_v_jepa_is_probed_on_episodes(tiny, command):
    assert "too few episodes to trust: 4" in command("probe.py", "--data", sample(), "--out", "out")
    assert json.loads(Path("out/probe.json").read_text())["agent position"]["rows"] == 8 * (
        1 + 2 + 2 + 2
    )


def test_files_in_the_wrong_form_say_what_to_do(tiny, refusal):
    Path("table.lance").mkdir()
    for name in ("tworoom.tar.zst", "pusht.h5.zst", "cube.h5.gz"):
        Path(name).touch()
    Path("cut.h5").write_bytes(sample().read_bytes()[:9999])
    h5py.File("empty.h5", "w").close()
    for name, cause in [
        ("table.lance", "swm convert"),
        ("tworoom.tar.zst", "tar -xf"),
        ("pusht.h5.zst", "zstd -d"),
        ("cube.h5.gz", "gunzip"),
        ("cut.h5", "not a whole HDF5"),
        ("empty.h5", "ep_offset"),
    ]:
        for stage in ("train.py", "surprise.py", "probe.py"):
            assert re.search(f"{name}: .*{cause}", refusal(stage, "--data", name))


def test_a_set_that_fits_in_memory_is_sampled_whole(monkeypatch):
    monkeypatch.setattr(episodes, "POOL_BYTES", 1)
    found = episodes.listed(sample())
    drawn = episodes.Pools(found, 8).draw(0, 16, 999, np.random.default_rng(0))
    every_start = {(one, start) for one in found for start in range(one.length - 15)}
    assert {(one, steps.start) for one, steps in drawn} == every_start


def test_an_angle_is_also_given_as_its_sine_and_cosine():
    [first, *_] = episodes.listed(sample("cube_swm006.h5.gz"))
    cos_and_sin = first.column("observation")[:, 26:28]  # the simulator's own
    found = first.quantities()["block yaw, sin and cos"]
    np.testing.assert_allclose(found, cos_and_sin[:, ::-1], atol=1e-6)
    assert "block position" in list(first.quantities())[:6]  # those that probe.png shows


@pytest.mark.parametrize("stage", [[train], [lewm, "train"]])
def test_ctrl_c_stops_the_loading_of_episodes_at_once(run, monkeypatch, stage):
    loaded = []

    def interrupted(episode, side, pixels=episodes.Episode.pixels):
        loaded.append(episode)
        signal.raise_signal(signal.SIGINT)
        return pixels(episode, side)

    monkeypatch.setattr(episodes.Episode, "pixels", interrupted)
    monkeypatch.setitem(lewm.SIZES, "paper", (lewm.Config(depth=1, predictor_depth=1), lewm.BRIEF))
    flags = ["--data", sample(), "--steps", 1, "--out" if train in stage else "--checkpoint", "run"]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            run(*stage, *flags)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(loaded) == 1


def test_coarser_meshes_keep_their_shape_and_only_whole_triangles():
    corners = np.array([[0, 0, 0], [0.01, 0, 0], [1, 0, 0], [0, 1, 0]]) + 0.02
    faces = np.array([[0, 1, 2], [1, 2, 3]] * 2)
    model = SimpleNamespace(
        nmesh=2,
        mesh_vert=np.vstack([corners, 100 * corners]),
        mesh_vertadr=[0, 4],
        mesh_vertnum=[4, 4],
        mesh_face=faces.copy(),
        mesh_facenormal=faces + 10,
        mesh_facetexcoord=faces + 20,
        mesh_faceadr=[0, 2],
        mesh_facenum=[2, 2],
    )
    record.coarsen_meshes(model, cell=0.1)
    assert model.mesh_facenum == [1, 2] and model.mesh_face[0].tolist() == [0, 2, 3]
    assert model.mesh_facenormal[0].tolist() == [11, 12, 13]
    assert np.array_equal(model.mesh_face[2:], faces[2:])


def test_a_large_file_is_held_one_pool_at_a_time(monkeypatch):
    monkeypatch.setattr(episodes, "WHOLE_BYTES", 0)
    monkeypatch.setattr(episodes, "POOL_BYTES", 80 * 8 * 8 * 3)
    found, seen = episodes.listed(sample()), set()
    pools = episodes.Pools(found, 8)
    for step in (0, 99, 100, 200):
        drawn = pools.draw(step, 16, 99, np.random.default_rng(step))
        assert len(pools.held) == 2 and pools.pixels(drawn).shape[:2] == (99, 16)
        seen |= set(pools.held)
    assert seen == set(found)


class Dot:
    """A world for record.py that needs no simulator: a dot that goes where its actions say."""

    steps = 40

    def __init__(self, side):
        self.side = side

    def reset(self, rng):
        self.at, self.colour = rng.uniform(3, 13, 2), 0

    def policy(self, rng):
        return rng.uniform(-1, 1, 2)

    def step(self, action):
        self.at = (self.at + 0.3 * action).clip(2, 14)

    def state(self):
        return {"proprio": self.at}

    def render(self):
        picture = np.zeros((16, 16, 3), np.uint8)
        picture[..., self.colour] = 255 * np.exp(
            -((np.indices((16, 16)).T - self.at) ** 2).sum(-1) / 18
        )
        return picture

    def visual(self):
        self.colour = 1

    def physical(self, rng):
        self.at = rng.uniform(3, 13, 2)


@pytest.fixture
def run(monkeypatch):
    """Run record.py or lewm.py, with the dot and a model of its size."""
    monkeypatch.setitem(record.WORLDS, "tworoom", Dot)
    config = replace(lewm.SMALL, resolution=16, width=16, projector=64)
    recipe = replace(lewm.BRIEF, steps=400, lr=5e-3, sigreg=0.02, directions=16)
    monkeypatch.setitem(lewm.SIZES, "paper", (config, recipe))

    def run(module, *args):
        monkeypatch.setattr("sys.argv", ["", *map(str, args)])
        module.main()

    return run


@pytest.mark.slow
def test_from_recording_to_probes_and_surprise(run, command):
    run(record, "tworoom", "--episodes", 150, "--resolution", 16, "--out", "dot.h5")
    run(record, "tworoom", "--episodes", 30, "--resolution", 16, "--out", "test.h5", "--test")
    run(lewm, "train", "--data", "dot.h5", "--checkpoint", "run", "--dtype", "float32")
    run(lewm, "latents", "--data", "dot.h5", "--checkpoint", "run", "--out", "z.npz")
    command("probe.py", "--latents", "z.npz", "--out", "probes")
    found = json.loads(Path("probes/probe.json").read_text())["agent position"]
    assert found["linear"]["r"] > 0.9 and found["mlp"]["r"] > 0.98 and "untrained" in found

    run(lewm, "surprise", "--data", "test.h5", "--checkpoint", "run", "--out", "lewm.jsonl")
    command(
        "surprise.py",
        "--data",
        "test.h5",
        "--checkpoint",
        save_tiny("tiny.pt"),
        "--out",
        "jepa.jsonl",
    )
    assert "overall" not in command("stats.py", "lewm.jsonl", "jepa.jsonl", "--out", "stats")
    files = json.loads(Path("stats/stats.json").read_text())["files"]
    ours, jepas = (files[name]["perturbations"]["tests"]["physical - untouched"] for name in files)
    assert ours["change"] == jepas["change"] == record.CHANGE and ours["p"] < 0.01


def test_the_untrained_baseline_gets_the_same_input_and_none_of_the_weights(run):
    run(lewm, "train", "--data", sample(), "--steps", 2, "--checkpoint", "run")
    net, twin = loaded("run")
    frames = torch.cat([one.pixels(16) for one in episodes.listed(sample())]).float()
    torch.testing.assert_close(twin.encoder.mean_frame, frames.mean(dim=0), atol=5, rtol=0)
    actions = np.vstack([one.actions() for one in episodes.listed(sample())])
    np.testing.assert_allclose(twin.action_mean, np.nanmean(actions, axis=0), atol=1e-5)
    np.testing.assert_allclose(twin.action_std, np.nanstd(actions, axis=0, ddof=1), atol=1e-5)
    assert twin.encoder.pixel_std == net.encoder.pixel_std > 1
    assert not torch.allclose(twin.encoder.out.weight, net.encoder.out.weight, atol=0.01)


def test_a_test_replays_the_same_actions_and_recording_resumes(run):
    for out, counts in [("whole.h5", [3]), ("parts.h5", [1, 3])]:
        for count in counts:
            run(record, "tworoom", "--episodes", count, "--resolution", 16, "--out", out, "--test")
    with h5py.File("whole.h5") as whole, h5py.File("parts.h5") as parts:
        assert all(np.array_equal(whole[key], parts[key], equal_nan=True) for key in whole)
        assert whole["pixels"].chunks[0] == 100 and "32001" in whole["pixels"]._filters
    check_trial(Path("whole.h5"))
    with pytest.raises(record.BadInput, match="holds other episodes"):
        run(record, "tworoom", "--resolution", 16, "--out", "whole.h5")


class Blue(Dot):
    def visual(self):
        self.colour = 2


def test_episodes_of_other_code_and_foreign_files_are_left_alone(run, monkeypatch):
    usual = [record, "tworoom", "--resolution", 16, "--test", "--episodes"]
    run(*usual, 1, "--out", "t.h5")
    with h5py.File("foreign.h5", "w") as file:
        file["notes"] = [1, 2]
    monkeypatch.setitem(record.WORLDS, "tworoom", Blue)
    for out in ("t.h5", "foreign.h5"):
        before = Path(out).read_bytes()
        with pytest.raises(record.BadInput, match="other flags or other code"):
            run(*usual, 2, "--out", out)
        assert Path(out).read_bytes() == before


class Dying(Dot):
    def reset(self, rng):
        signal.raise_signal(signal.SIGKILL)


@posix_only
def test_a_simulator_that_dies_is_one_line_and_loses_nothing(run, monkeypatch):
    usual = [record, "tworoom", "--resolution", 16, "--out", "t.h5", "--episodes"]
    run(*usual, 2)
    monkeypatch.setitem(record.WORLDS, "tworoom", Dying)
    with pytest.raises(record.BadInput, match="a worker died.*lower --workers"):
        run(*usual, 3)
    assert len(episodes.listed(Path("t.h5"))) == 2


@pytest.mark.slow
def test_a_killed_recording_leaves_no_worker_behind_and_resumes(run, monkeypatch):
    usual = ["tworoom", "--resolution", "16", "--out", "t.h5", "--episodes"]
    Path("killed.py").write_text(KILLED)
    process = launch(Path("killed.py").absolute(), *usual, 99)
    try:
        process.communicate(timeout=60)  # its output ends only when its last worker has
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    monkeypatch.setitem(record.WORLDS, "tworoom", Long)
    run(record, *usual, 2)
    assert len(episodes.listed(Path("t.h5"))) == 2


class Long(Dot):
    steps = 400  # more pixels than a pipe holds


KILLED = """
import signal, time
from test_lewm import Long, record

def append(file, columns, append=record.append):
    append(file, columns)
    time.sleep(1)
    signal.raise_signal(signal.SIGKILL)

record.WORLDS["tworoom"], record.append = Long, append
if __name__ == "__main__":
    record.main()
"""


def check_trial(path):
    untouched, visual, physical = sorted(episodes.listed(path))[:3]
    for changed, moved in [(visual, False), (physical, True)]:
        assert np.array_equal(changed.actions(), untouched.actions(), equal_nan=True)
        assert (changed.pixels(16) != untouched.pixels(16)).flatten(1).any(1).nonzero()[
            0
        ] == record.CHANGE
        states = [np.hstack(list(one.quantities().values())) for one in (changed, untouched)]
        assert np.allclose(*states) != moved


@pytest.mark.skipif(
    not importlib.util.find_spec("stable_worldmodel"), reason="needs the record extra"
)
@pytest.mark.parametrize("world", record.WORLDS)
@pytest.mark.slow
def test_the_real_simulators_replay_exactly(world):
    usual = ["extras/record.py", world, "--test", "--episodes", 2, "--resolution", 64, "--workers"]
    for workers in (1, 2):  # the second trial is made by a used simulator, and by a fresh one
        finish(launch(*usual, workers, "--out", f"{workers}.h5"))
    with h5py.File("1.h5") as one, h5py.File("2.h5") as two:
        assert all(np.array_equal(one[key], two[key], equal_nan=True) for key in one)
    assert episodes.environment(Path("1.h5").absolute()) == world
    check_trial(Path("1.h5").absolute())


@pytest.mark.parametrize("as_the_paper", [False, True])
def test_stopped_training_resumes_exactly(run, monkeypatch, as_the_paper):
    if as_the_paper:  # a ViT, and AdamW alone
        config = replace(lewm.SIZES["paper"][0], encoder="vit", patch=8, depth=1, heads=2)
        monkeypatch.setitem(lewm.SIZES, "paper", (config, lewm.Recipe(batch=8, directions=16)))
    usual = [lewm, "train", "--data", sample(), "--steps", 4, "--checkpoint"]
    run(*usual, "whole")

    def interrupted(recipe, step, learning_rate=lewm.learning_rate):
        if step == 1:
            signal.raise_signal(signal.SIGTERM)
        return learning_rate(recipe, step)

    with monkeypatch.context() as patch, pytest.raises(lewm.Stopped):
        patch.setattr(lewm, "learning_rate", interrupted)
        run(*usual, "broken")
    assert torch.load("broken/lewm.pt")["step"] == 2
    run(*usual, "broken")
    torch.testing.assert_close(
        *(torch.load(f"{out}/lewm.pt")["weights"] for out in ("whole", "broken")), atol=0, rtol=0
    )
    with pytest.raises(lewm.BadInput, match="holds another run"):
        run(*usual, "whole", "--seed", 1)


@pytest.mark.parametrize("frozen", ["lewm", "0.2/lewm"])
def test_a_stopped_run_of_an_earlier_version_resumes_and_says_so(run, monkeypatch, capsys, frozen):
    saved = torch.load(ROOT / "tests/frozen" / frozen / "lewm.pt")
    settings = saved["settings"]
    settings["steps"] += 1  # so that it is one step short
    checkpoint.write(saved, Path("run/lewm.pt"))
    recipe = lewm.Recipe(**{key: settings[key] for key in settings.keys() & asdict(lewm.BRIEF)})
    monkeypatch.setitem(lewm.SIZES, "paper", (lewm.Config(**saved["config"]), recipe))
    run(lewm, "train", "--data", sample(), "--checkpoint", "run")
    assert "lewm.pt; other code trained its first steps" in capsys.readouterr().out
    assert torch.load("run/lewm.pt")["optimizer"]["state"][0]["step"] == settings["steps"]


def test_a_finished_run_is_never_passed_off_as_other_codes(run, monkeypatch, capsys):
    usual = [lewm, "train", "--data", sample(), "--steps", 2, "--checkpoint", "run"]
    run(*usual)
    source = Path(lewm.__file__).read_text(encoding="utf-8")
    monkeypatch.setattr(lewm, "__file__", "edited.py")
    Path("edited.py").write_text(source + "# a comment\n", encoding="utf-8")
    run(*usual)
    assert "nothing to do" in capsys.readouterr().out
    Path("edited.py").write_text(source.replace("= error + ", "= 2 * error + "), encoding="utf-8")
    with pytest.raises(lewm.BadInput, match="trained by other code"):
        run(*usual)


def test_scores_resume_only_under_the_code_that_gave_them(run, monkeypatch):
    run(lewm, "train", "--data", sample(), "--steps", 2, "--checkpoint", "run")
    usual = [lewm, "surprise", "--data", sample(), "--checkpoint", "run", "--out", "s.jsonl"]
    monkeypatch.setattr("surprise.draw", lambda *args: None)  # figures take most of the time
    run(*usual)
    whole = read_lines("s.jsonl")
    write_lines("s.jsonl", whole[:1])
    with monkeypatch.context() as patch, pytest.raises(lewm.BadInput, match="by other code"):
        patch.setattr(lewm.LeWM, "errors", lambda net, z, actions: z[:, 1:].abs().mean(dim=-1))
        run(*usual)
    run(*usual)
    assert read_lines("s.jsonl") == whole


def test_a_new_field_with_a_default_disowns_no_run(run, monkeypatch, capsys):
    usual = [lewm, "train", "--data", sample(), "--steps", 2, "--checkpoint", "run"]
    run(*usual)
    before = checkpoint.fingerprint(loaded("run")[0])
    grown = [
        make_dataclass(type(old).__name__, [("new", int, 7)], bases=(type(old),), frozen=True)(
            **asdict(old)
        )
        for old in lewm.SIZES["paper"]
    ]
    monkeypatch.setitem(lewm.SIZES, "paper", grown)
    monkeypatch.setattr(lewm, "Config", type(grown[0]))
    run(*usual)
    assert "nothing to do" in capsys.readouterr().out
    net, _ = loaded("run")
    assert net.config.new == 7 and checkpoint.fingerprint(net) == before


def test_an_error_in_the_model_keeps_its_traceback(attempt, monkeypatch, release):
    monkeypatch.setattr(lewm, "projector", lambda config: config.typo)
    outcome = attempt("extras/lewm.py", "latents", "--data", sample(), "--checkpoint", release())
    assert "Traceback" in outcome.failure


@pytest.mark.slow
def test_released_weights_score_and_bad_ones_are_refused(command, refusal, release):
    usual = ["extras/lewm.py", "surprise", "--data", sample(), "--checkpoint", release()]
    command(*usual, "--out", "reported.jsonl")
    command(*usual, "--out", "measured.jsonl", "--actions", sample())
    net, _ = loaded("release")
    with h5py.File(sample()) as file:
        actions, starts, lengths = file["action"][:], file["ep_offset"][:], file["ep_len"][:]
        frames = episodes.shrink(file["pixels"][:16:5], 28)
    used = np.delete(actions, starts + lengths - 1, axis=0)
    scales = {"reported": ([0.00314, -0.05159], [0.86757, 0.86888])}
    scales["measured"] = used.mean(axis=0), used.std(axis=0, ddof=1)
    for name, (mean, sd) in scales.items():
        net.action_mean, net.action_std = torch.tensor(mean), torch.tensor(sd)
        z = net.encode(frames[None])
        error = (net.predict(z[:, :3], torch.tensor(actions[None, :15])) - z[:, 1:])[0, -1]
        line = read_lines(f"{name}.jsonl")[0]
        assert line["spans"][0] == [0, 15]
        assert line["surprise"][0][0] == pytest.approx(error.square().mean().item(), rel=1e-5)
    assert "release: does not fit" in refusal(*usual, "--data", sample("cube_swm006.h5.gz"))
    for gone in ("gone", "runs/lewm/gone"):
        assert f"{gone}: no such checkpoint" in refusal(*usual, "--checkpoint", gone)


def test_perturbations_get_scipys_paired_test_and_are_never_pooled(command, monkeypatch):
    untouched, visual, physical = (
        np.random.default_rng(0).random((3, 9, 1, 4)) + np.arange(3)[:, None, None, None]
    )
    visual[..., :2] = physical[..., :2] = untouched[..., :2]
    made = lines(zip(untouched, visual), "visual") + lines(zip(untouched, physical), "physical")
    write_lines("s.jsonl", [line | {"scene": line["scene"].split("/")[1]} for line in made])
    drawn = []
    monkeypatch.setattr(plots, "legend", lambda figure, marks: drawn.append(figure))
    command("stats.py", "s.jsonl", "--out", "out")
    found = json.loads(Path("out/stats.json").read_text())["files"]["s.jsonl"]
    assert set(found["rows"]) == {"group visual", "group physical"}
    for name, high, low in [
        ("physical - untouched", physical, untouched),
        ("physical - visual", physical, visual),
    ]:
        theirs, ours = (
            scipy.stats.ttest_rel(high[:, 0], low[:, 0], alternative="greater"),
            found["perturbations"]["tests"][name],
        )
        assert (ours["change"], ours["t"]) == (2, pytest.approx(theirs.statistic[2]))
        assert math.isclose(ours["by_step"][3]["p"], theirs.pvalue[3])
    curves = [line.get_ydata() for line in drawn[0].axes[0].lines]
    np.testing.assert_allclose(curves, np.mean([untouched, visual, physical], axis=(1, 2)))
