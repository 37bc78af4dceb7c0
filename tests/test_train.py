import math
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, finish, launch, processes, read_lines
from hypothesis import given
from hypothesis import strategies as st
from media import noise, write_video

import masks
import model
import train
from common import distributed
from common.cli import BadInput
from data import clips, runs

EXACT = ["--dtype", "float32"]


def weights(folder):
    return model.load(Path(folder, "checkpoint.pt"))[0].state_dict()


def step_of(folder):
    return model.load(Path(folder, "checkpoint.pt"))[1]["step"]


@pytest.fixture
def small_b(monkeypatch):
    """The paper's recipe, on a model that takes no time."""
    monkeypatch.setitem(model.SIZES, "B", TINY)
    return ["train.py", "--size", "B", *EXACT]


@pytest.fixture
def videos():
    for i in range(3):
        write_video(f"videos/{i}.mp4", noise(40, seed=i, size=(32, 48)), fps=10)
    write_video("videos/short.mp4", noise(5))
    Path("videos/broken.mp4").write_text("no video")
    return "videos"


def during_step(monkeypatch, number, action):
    original = runs.Run.watch

    def watch(run, targets):
        if run.step == number:
            action(run)
        original(run, targets)

    monkeypatch.setattr(runs.Run, "watch", watch)


def test_the_schedules_are_table_s1s():
    assert (train.PAPER.steps, train.PAPER.batch) == (90_000, 3072)
    assert train.schedule(train.PAPER, 0) == pytest.approx((2e-4, 0.04, 0.998))
    # By hand: cos(pi 12/112.5) = 0.944376, cos(pi 78/100.5) = -0.762682, cos(0.8 pi) = -0.809017.
    assert train.schedule(train.PAPER, 12_000) == pytest.approx(
        (6.25e-4, 0.0500123, 0.9982133), rel=1e-5
    )
    assert train.schedule(train.PAPER, 90_000) == pytest.approx(
        (7.5043e-5, 0.365623, 0.9996), rel=1e-4
    )
    short = replace(train.PAPER, steps=900)
    for step in (60, 120, 899):
        assert train.schedule(short, step) == pytest.approx(train.schedule(train.PAPER, 100 * step))


def test_biases_and_norms_do_not_decay(small_b, command):
    command(*small_b, "--steps", 1, "--batch", 2)
    [state] = torch.load("runs/B/checkpoint.pt")["optimizers"]
    for group in state["param_groups"]:
        [dimensions] = {state["state"][i]["exp_avg"].ndim for i in group["params"]}
        assert (group["weight_decay"], group["lr"]) == (0.04 if dimensions == 2 else 0, 2e-4)


@given(st.integers(1, 100), st.integers(0, 9), st.integers(1, 40))
def test_micro_batches_cover_a_share_and_stay_within_groups(each, rank, most):
    share = range(rank * each, (rank + 1) * each)
    parts = clips.split(share, most)
    assert [clip for part in parts for clip in part] == list(share)
    assert all(
        len(part) == len(parts[0]) <= most and part[0] // 24 == part[-1] // 24 for part in parts
    )


def test_an_uneven_batch_is_refused_with_the_nearest(monkeypatch):
    monkeypatch.setattr(distributed, "COUNT", 7)
    with pytest.raises(BadInput, match="--batch 3066 or 3073"):
        train.share_of(3072)


def test_accumulation_equals_the_large_batch(small_b, command):
    for micro in (24, 5):
        command(*small_b, "--steps", 3, "--batch", 48, "--micro-batch", micro, "--out", micro)
    torch.testing.assert_close(weights("5"), weights("24"), atol=2e-5, rtol=0)
    command(*small_b, "--steps", 3, "--batch", 48, "--seed", 1)
    assert not torch.allclose(
        weights("runs/B")["encoder.embed.bias"], weights("24")["encoder.embed.bias"]
    )


@pytest.mark.parametrize("shape", [(24, 8), (8, 8), (8, 24)])
def test_muon_is_torchs_but_for_its_rounding(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.ones(shape, requires_grad=True) for _ in range(2))
    rates = {"lr": 0.1, "weight_decay": 0.2}
    both = (
        train.Muon([ours], rates),
        torch.optim.Muon([theirs], **rates, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(5, *shape):
        ours.grad, theirs.grad = gradient, gradient.clone()
        for optimizer in both:
            optimizer.step()
    decayed = 0.98**5
    assert (ours - theirs).norm() < 0.05 * (theirs - decayed).norm()


def moments(folder):
    """Muon magnifies the rounding in small directions, so runs are compared by their gradients too."""
    states = torch.load(Path(folder, "checkpoint.pt"))["optimizers"]
    return [s.get("exp_avg", s.get("average")) for state in states for s in state["state"].values()]


def test_two_processes_equal_one(videos, command):
    usual = ["train.py", "--data", videos, "--steps", 2, "--batch", 12, "--mask", "block", *EXACT]
    command(*usual, "--out", "one", "--workers", 0)
    output = finish(launch(*usual, "--out", "two", "--micro-batch", 2, torchrun=processes(2)))
    torch.testing.assert_close(moments("two"), moments("one"), atol=2e-6, rtol=0)
    torch.testing.assert_close(weights("two"), weights("one"), atol=2e-3, rtol=0)
    losses = [[row["loss"] for row in read_lines(f"{out}/log.jsonl")] for out in ("one", "two")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert (
        output.count("broken.mp4") == output.count("short.mp4") == 1
        and "2 unusable files" in output
    )


@pytest.mark.parametrize("size, stop", [("toy", signal.SIGINT), ("B", signal.SIGTERM)])
def test_a_stopped_run_goes_on_exactly(small_b, attempt, command, monkeypatch, size, stop):
    usual = ["train.py", "--size", size, "--steps", 5, "--batch", 4, "--micro-batch", 2]
    command(*usual, "--out", "whole")
    with monkeypatch.context() as patch:
        during_step(patch, 2, lambda run: signal.raise_signal(stop))  # between two micro-batches
        assert "stopped at step 2" in attempt(*usual, "--out", "broken").failure
    with open("broken/log.jsonl", "a") as log:
        log.write('{"step": 3}\n{"st')  # as a kill after the checkpoint would leave it
    command(*usual, "--out", "broken")
    torch.testing.assert_close(weights("broken"), weights("whole"), atol=0, rtol=0)
    logs = [
        [(row["step"], row["loss"]) for row in read_lines(f"{o}/log.jsonl")]
        for o in ("whole", "broken")
    ]
    assert logs[0] == logs[1] and len(logs[0]) == 5


def wait_for_step(process, out, step):
    log = Path(out, "log.jsonl")
    while not (log.exists() and log.read_text().count("\n") >= step):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def test_ctrl_c_reaches_the_workers_too_and_still_saves(videos):
    process = launch("train.py", "--data", videos, "--batch", 2, "--steps", 100, "--workers", 2)
    wait_for_step(process, "runs/toy", 1)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert f"stopped at step {step_of('runs/toy')}" in output and "Traceback" not in output


def test_a_dead_worker_is_one_line_and_a_run_is_never_shared(videos, refusal):
    usual = ["train.py", "--data", videos, "--batch", 2, "--steps", 1000, "--workers", 2]
    process = launch(*usual)
    wait_for_step(process, "runs/toy", 1)
    assert "another command is writing it" in refusal(*usual)
    os.kill(children(process)[0], signal.SIGKILL)
    output = process.communicate(timeout=60)[0]
    assert "a loader worker died" in output and "Traceback" not in output


def children(process):
    return [int(pid) for pid in subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()]


def test_a_run_goes_on_after_its_videos_have_moved(small_b, videos, command):
    command(*small_b, "--steps", 1, "--batch", 2, "--workers", 0, "--data", videos)
    moved = Path(videos).rename("elsewhere")
    assert "at step 1 of 1" in command(*small_b, "--steps", 1, "--batch", 2, "--data", moved)


def test_two_nodes_train_together_and_one_may_die(command):
    """Killing a node's worker is a crash: it gets no chance to save or to say goodbye."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    usual = ["train.py", "--steps", 40, "--batch", 4, *EXACT]
    place = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--node-rank"]
    first, second = (launch(*usual, "--out", "two", torchrun=[*place, rank]) for rank in (0, 1))
    wait_for_step(first, "two", 3)
    for worker in children(second):
        os.kill(worker, signal.SIGKILL)
    second.kill()
    assert "lost another process" in first.communicate(timeout=100)[0]
    assert 3 <= (step := step_of("two")) < 40

    assert f"at step {step} of 40" in command(*usual, "--out", "two")
    command(*usual, "--out", "one")
    losses = [[row["loss"] for row in read_lines(f"{out}/log.jsonl")] for out in ("one", "two")]
    assert losses[1] == pytest.approx(losses[0], abs=2e-3)


def test_other_settings_never_overwrite_a_run(small_b, tiny, command, refusal):
    usual = [*small_b, "--steps", 1, "--batch", 2]
    command(*usual)
    before = {path: path.read_bytes() for path in Path("runs").glob("*/*")}
    for flags in [
        ["--seed", 1],
        ["--steps", 2],
        ["--mask", "random"],
        ["--target", "pixels"],
        ["--clips", 9],
    ]:
        assert "holds another run" in refusal(*usual, *flags)
    assert "no run of ours" in refusal(*usual, "--out", tiny.parent)
    assert "at step 1 of 1" in command(*usual)
    assert {path: path.read_bytes() for path in Path("runs").glob("*/*")} == before


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(small_b, refusal, monkeypatch):
    monkeypatch.setattr(runs, "SAVE_EVERY", 0)
    during_step(monkeypatch, 2, lambda run: run.net.predictor.project.bias.data.fill_(math.nan))
    assert "step 2: the loss is not finite" in refusal(
        *small_b, "--steps", 5, "--batch", 2, "--micro-batch", 1
    )
    assert step_of("runs/B") == 2 and all(w.isfinite().all() for w in weights("runs/B").values())


def test_running_out_of_memory_names_the_flag(small_b, refusal, monkeypatch):
    during_step(monkeypatch, 0, lambda run: torch.empty(2**55))
    assert "lower --micro-batch (now 8)" in refusal(*small_b, "--steps", 1, "--batch", 24)


def test_with_nothing_usable_it_stops_and_says_why(small_b, refusal):
    write_video("videos/short.mp4", noise(5))
    assert "short.mp4: lasts 0.17 s" in refusal(*small_b, "--data", "videos")
    Path("empty").mkdir()
    assert "empty: no videos there" in refusal(*small_b, "--data", "empty")
    assert "gone: no such" in refusal(*small_b, "--data", "gone")
    assert not Path("runs/B/checkpoint.pt").exists()


@pytest.mark.parametrize(
    "flags", [["--target", "pixels"], ["--mask", "causal"], ["--frame-fraction", 0.5]]
)
def test_an_ablation_trains_and_is_scored(small_b, videos, command, flags):
    usual = [*small_b, "--data", videos, "--steps", 2, "--batch", 2, "--workers", 0]
    for out, more in [("plain", []), ("ablated", flags)]:
        command(*usual, *more, "--out", out)
        command(
            "surprise.py", "--checkpoint", out, "--data", "videos/0.mp4", "--out", f"{out}.jsonl"
        )
    assert read_lines("ablated.jsonl")[0]["surprise"] != read_lines("plain.jsonl")[0]["surprise"]


def test_the_toy_world_can_be_limited():
    def distinct(limit):
        source = clips.Toy(TINY, limit)
        drawn = torch.cat([source.clips([0, step, 0], slice(0, 24), {}) for step in range(5)])
        return {clip.numpy().tobytes() for clip in drawn}

    assert len(distinct(None)) == 120 and len(distinct(10)) == 10 and distinct(3) < distinct(10)


def test_collapse_is_told_from_health():
    rng = np.random.default_rng(0)
    healthy = torch.tensor(rng.standard_normal((48, 12, 32)))
    assert runs.health(healthy) == pytest.approx(
        {"spread": 1, "rank": 32, "collapsed": False}, rel=0.03
    )
    assert runs.health(torch.ones(48, 12, 32))["collapsed"]
    assert runs.health(healthy[:1] + 1e-4 * healthy)["collapsed"]  # position is all that it knows
    assert runs.health(healthy[:, :, :1] * healthy[0, 0])["collapsed"]  # one direction is left


def test_a_collapse_is_announced_once(small_b, attempt, monkeypatch):
    monkeypatch.setattr(
        model.VJEPA, "targets", lambda net, patches, where: where.repeat(len(patches), 1, 8)
    )
    assert attempt(*small_b, "--steps", 3, "--batch", 2).err.count("have collapsed") == 1
    assert all(row["collapsed"] for row in read_lines("runs/B/log.jsonl"))


def test_blocks_compile_whole_and_for_masks_of_any_length():
    graphs, net = [], model.VJEPA(replace(TINY, depth=2, predictor_depth=2))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for block in net.modules():
        if isinstance(block, model.Block):
            block.compile(dynamic=True, fullgraph=True, backend=backend)
    videos, counts = torch.zeros(2, 16, 16, 16, 3), []
    for seen in (4, 6, 10, 14):
        net(videos, [masks.future(net.config.grid(16, 16), seen, clips=2)])
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1]


def test_a_machine_with_no_compiler_still_trains(tmp_path):
    script = "import conftest, model, train; model.SIZES['B'] = conftest.TINY; train.main()"
    words = [sys.executable, "-c", script, "--size", "B", "--steps", "1", "--batch", "1008"]
    bare = {"CXX": "absent", "PATH": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    environment = os.environ | bare | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    done = subprocess.run(
        [*words, "--micro-batch", "24"], env=environment, capture_output=True, text=True
    )
    assert "Trained" in done.stdout and "Traceback" not in done.stderr
