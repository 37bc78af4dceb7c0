import argparse
import errno
import math
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, finish, launch, posix_only, processes, read_lines, save_tiny
from hypothesis import given
from hypothesis import strategies as st
from media import noise, read_clock, write_clock, write_images, write_video

import masks
import model
import train
from common import devices, files
from common.cli import BadInput, Stopped
from data import clips

EXACT = ["--dtype", "float32"]


def weights(folder):
    return model.load(folder).state_dict()


def step_of(folder):
    return torch.load(Path(folder, "checkpoint.pt"))["step"]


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
    """Do something to the model in a step's first forward pass."""
    forward, schedule, now = model.VJEPA.forward, train.schedule, [0]

    def watched_forward(net, *given):
        if now[0] == number:
            now[0] = None
            action(net)
        return forward(net, *given)

    def watched_schedule(recipe, step):
        now[0] = step + 1
        return schedule(recipe, step)

    monkeypatch.setattr(model.VJEPA, "forward", watched_forward)
    monkeypatch.setattr(train, "schedule", watched_schedule)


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


def test_the_toys_rate_holds_its_peak_and_then_falls_to_nothing():
    rates = [train.schedule(replace(train.TOY, steps=1000), s)[0] for s in (30, 429, 715, 1000)]
    assert rates == pytest.approx([3e-3, 3e-3, (3e-3 + 1e-6) / 2, 1e-6])


def test_biases_and_norms_do_not_decay(small_b, command):
    command(*small_b, "--steps", 1, "--batch", 2)
    [state] = torch.load("runs/B/checkpoint.pt")["optimizers"]
    for group in state["param_groups"]:
        [dimensions] = {state["state"][i]["exp_avg"].ndim for i in group["params"]}
        assert (group["weight_decay"], group["lr"]) == (0.04 if dimensions == 2 else 0, 2e-4)


@given(st.integers(1, 100), st.integers(0, 9), st.integers(1, 40))
def test_micro_batches_cover_a_share_and_stay_within_groups(each, rank, most):
    with mock.patch.multiple(devices, RANK=rank, WORLD_SIZE=10):
        parts = clips.split(10 * each, most, group=24)
    covered = [24 * part.group + row for part in parts for row in range(24)[part.rows]]
    assert covered == list(range(rank * each, (rank + 1) * each))
    assert all(part.size == parts[0].size <= most for part in parts)


def test_an_uneven_batch_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "WORLD_SIZE", 7)
    with pytest.raises(BadInput, match="--batch 3072 must be a multiple of the 7 processes"):
        clips.split(3072, 24, group=24)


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
    muon = train.Muon([ours], torch.float32)
    muon.param_groups[0].update(lr=0.05, weight_decay=0.4)  # our steps are twice the size
    options = dict(lr=0.1, weight_decay=0.2, ns_steps=3, adjust_lr_fn="match_rms_adamw")
    both = muon, torch.optim.Muon([theirs], **options)
    for gradient in torch.randn(5, *shape):
        ours.grad, theirs.grad = gradient, gradient.clone()
        for optimizer in both:
            optimizer.step()
    decayed = 0.98**5
    assert (ours - theirs).norm() < 0.05 * (theirs - decayed).norm()


def moments(folder):
    """Muon magnifies the rounding in small directions, so gradients are compared too."""
    states = torch.load(Path(folder, "checkpoint.pt"))["optimizers"]
    return [s.get("exp_avg", s.get("average")) for state in states for s in state["state"].values()]


@pytest.mark.slow
def test_two_processes_equal_one(videos, command):
    usual = ["train.py", "--data", videos, "--steps", 2, "--batch", 12, "--mask", "block", *EXACT]
    command(*usual, "--out", "one", "--workers", 0)
    output = finish(launch(*usual, "--out", "two", "--micro-batch", 2, torchrun=processes(2)))
    torch.testing.assert_close(moments("two"), moments("one"), atol=2e-6, rtol=0)
    torch.testing.assert_close(weights("two"), weights("one"), atol=2e-3, rtol=0)
    losses = [[row["loss"] for row in read_lines(f"{out}/log.jsonl")] for out in ("one", "two")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert output.count("broken.mp4") == 1 and "unusable files skipped: 1" in output
    assert "short.mp4" not in output  # it is padded


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
@posix_only
def test_a_closing_terminal_and_slurms_warnings_ask_to_stop(name):
    with devices.StopRequests() as requests, pytest.raises(Stopped):
        signal.raise_signal(signal.Signals[name])
        requests.check()


@pytest.mark.parametrize("size, stop", [("toy", signal.SIGINT), ("B", signal.SIGTERM)])
def test_a_stopped_run_resumes_exactly(small_b, attempt, command, monkeypatch, size, stop):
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


@pytest.mark.slow
def test_ctrl_c_reaches_the_workers_too_and_still_saves(videos):
    process = launch("train.py", "--data", videos, "--batch", 2, "--steps", 100, "--workers", 2)
    wait_for_step(process, "runs/toy", 1)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert f"stopped at step {step_of('runs/toy')}" in output and "Traceback" not in output


@pytest.mark.slow
def test_a_dead_worker_is_one_line_and_a_run_is_never_shared(videos, refusal):
    usual = ["train.py", "--data", videos, "--batch", 2, "--steps", 1000, "--workers", 2]
    process = launch(*usual)
    wait_for_step(process, "runs/toy", 1)
    assert "another command is writing it" in refusal(*usual)
    # From Python 3.14 on, workers are the children of a server, and not of the command.
    newest = subprocess.check_output(["pgrep", "-n", "-g", str(process.pid)])
    os.kill(int(newest), signal.SIGKILL)
    output = process.communicate(timeout=60)[0]
    assert "a worker died" in output and "Traceback" not in output


def children(process):
    return [int(pid) for pid in subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()]


def test_a_run_resumes_after_its_videos_have_moved(small_b, videos, command):
    command(*small_b, "--steps", 1, "--batch", 2, "--workers", 0, "--data", videos)
    moved = Path(videos).rename("elsewhere")
    assert "at step 1 of 1" in command(*small_b, "--steps", 1, "--batch", 2, "--data", moved)


@pytest.mark.slow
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
    logs = (read_lines(f"{out}/log.jsonl") for out in ("one", "two"))
    one, two = ({row["step"]: row["loss"] for row in log} for log in logs)
    two.setdefault(step, one[step])  # the dead node may have taken its share of that loss along
    assert two == pytest.approx(one, abs=2e-3)


def test_other_settings_never_overwrite_a_run(small_b, tiny, command, refusal):
    usual = [*small_b, "--steps", 1, "--batch", 2]
    command(*usual)
    before = {path: path.read_bytes() for path in Path("runs").glob("*/[!.]*")}
    for flags in [
        ["--seed", 1],
        ["--steps", 2],
        ["--mask", "random"],
        ["--target", "pixels"],
        ["--clips", 9],
    ]:
        assert "holds another run" in refusal(*usual, *flags)
    assert "no run that could resume" in refusal(*usual, "--out", tiny.parent)
    assert "at step 1 of 1" in command(*usual)
    assert {path: path.read_bytes() for path in Path("runs").glob("*/[!.]*")} == before


def test_weights_that_are_not_finite_leave_the_last_good_checkpoint(small_b, refusal, monkeypatch):
    monkeypatch.setattr(train, "SAVE_EVERY", 0)
    during_step(monkeypatch, 2, lambda net: net.predictor.project.bias.data.fill_(math.nan))
    assert "not finite" in refusal(*small_b, "--steps", 5, "--batch", 2, "--micro-batch", 1)
    assert step_of("runs/B") == 2 and all(w.isfinite().all() for w in weights("runs/B").values())


def test_a_step_whose_gradient_is_not_finite_is_skipped_and_counted(small_b, command, monkeypatch):

    def spoil(net):
        net.encoder.embed.bias.grad = torch.full([24], math.inf)

    during_step(monkeypatch, 1, spoil)
    printed = command(*small_b, "--steps", 3, "--batch", 2, "--keep-every", 1)
    first, second, third = (weights(f"runs/B/step{step}.pt") for step in (1, 2, 3))
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    assert 0 < (third["encoder.embed.bias"] - second["encoder.embed.bias"]).abs().max() < 1e-2
    assert "non-finite steps skipped: 1" in printed
    assert [row["skipped_steps"] for row in read_lines("runs/B/log.jsonl")] == [0, 1]


def test_many_such_steps_in_a_row_stop_the_run(small_b, refusal, monkeypatch):
    monkeypatch.setattr(model.VJEPA, "distance", lambda net, a, b: math.nan * a.mean(dim=-1))
    assert "step 20: 20 gradients in a row" in refusal(*small_b, "--steps", 50, "--batch", 2)
    assert not Path("runs/B/checkpoint.pt").exists()


def test_running_out_of_memory_names_the_flag(small_b, refusal, monkeypatch):
    during_step(monkeypatch, 0, lambda run: torch.empty(2**55))
    assert "lower --micro-batch (now 24)" in refusal(*small_b, "--steps", 1, "--batch", 24)


def test_with_nothing_usable_it_stops_and_says_why(small_b, refusal):
    Path("videos").mkdir()
    Path("videos/bad.mp4").write_text("no video")
    line = refusal(*small_b, "--data", "videos", "--steps", 1, "--batch", 2)
    assert "no usable video among 1 tried" in line and "bad.mp4: not a readable" in line
    Path("empty").mkdir()
    assert "empty: no videos there" in refusal(*small_b, "--data", "empty")
    assert "gone: no such" in refusal(*small_b, "--data", "gone")
    assert not Path("runs/B/checkpoint.pt").exists()


@pytest.fixture
def inputs(monkeypatch):
    """The clips and masks of each forward pass."""
    seen, forward = [], model.VJEPA.forward
    monkeypatch.setattr(
        model.VJEPA, "forward", lambda net, *given: seen.append(given) or forward(net, *given)
    )
    return seen


def test_the_ablations_flags_reach_the_step(small_b, command, inputs):
    write_clock("long.mp4", seconds=16)
    usual = [*small_b, "--data", "long.mp4", "--steps", 3, "--batch", 4, "--workers", 0]
    with mock.patch("data.clips.crop", return_value=((40, 40), slice(None), slice(None))):
        command(*usual, "--mask", "causal", "--frame-fraction", 0.25, "--resolution", 40)
    for videos, drawn in inputs:
        assert all(6 <= read_clock(frame) <= 10 for clip in videos for frame in clip)
        assert len(drawn) == 2 and all(mask.context.max() < 6 * 25 for mask in drawn)


def test_a_pixel_predictor_trains_and_is_scored_by_its_pixels(small_b, command):
    command(*small_b, "--steps", 2, "--batch", 2, "--target", "pixels")
    net = model.load("runs/B")
    (
        torch.nn.init.zeros_(net.predictor.project.weight),
        torch.nn.init.zeros_(net.predictor.project.bias),
    )
    model.save(net, "zero.pt")
    command(
        "surprise.py",
        "--checkpoint",
        "zero.pt",
        "--data",
        write_images("v", noise(16)),
        "--out",
        "s",
    )
    # Predicting 0 for 128 values of sample variance 1 has a mean squared error of 127 / 128.
    np.testing.assert_allclose(read_lines("s")[0]["surprise"], 127 / 128, atol=1e-4)


def test_the_toy_world_can_be_limited():
    def distinct(limit):
        source = clips.Toy(clips.Shape(24, 16, 16, 5), limit, noise=0)  # noise is always new
        drawn = torch.cat([source.clips([0, step, 0], slice(0, 24), {}) for step in range(5)])
        return {clip.numpy().tobytes() for clip in drawn}

    assert len(distinct(None)) == 120 and len(distinct(10)) == 10 and distinct(3) < distinct(10)


def test_collapse_is_told_from_health():
    rng = np.random.default_rng(0)
    healthy = torch.tensor(rng.standard_normal((48, 12, 32)))
    assert train.collapse_check(healthy) == pytest.approx(
        {"spread": 1, "rank": 32, "collapsed": False}, rel=0.03
    )
    assert train.collapse_check(torch.ones(48, 12, 32))["collapsed"]
    assert train.collapse_check(healthy[:1] + 1e-4 * healthy)[
        "collapsed"
    ]  # position is all that it knows
    assert train.collapse_check(healthy[:, :, :1] * healthy[0, 0])[
        "collapsed"
    ]  # one direction is left


def test_a_collapse_is_announced_once(small_b, attempt, monkeypatch):
    monkeypatch.setattr(
        model.VJEPA, "targets", lambda net, patches, where: where.repeat(len(patches), 1, 8)
    )
    assert attempt(*small_b, "--steps", 3, "--batch", 2).err.count("have collapsed") == 1
    assert all(row["collapsed"] for row in read_lines("runs/B/log.jsonl"))


@pytest.mark.slow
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
        net(videos, [masks.future(net.config.grid(16, 16), seen)])
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1]


@pytest.mark.slow
def test_a_machine_with_no_compiler_still_trains(tmp_path):
    script = "import conftest, model, train; model.SIZES['B'] = conftest.TINY; train.main()"
    words = [sys.executable, "-c", script, "--size", "B", "--steps", "1", "--batch", "1008"]
    bare = {"CXX": "absent", "PATH": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    environment = os.environ | bare | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    done = subprocess.run(
        [*words, "--micro-batch", "24"], env=environment, capture_output=True, text=True
    )
    assert "Trained" in done.stdout and "Traceback" not in done.stderr


def test_other_videos_of_the_same_names_are_another_run(small_b, command, refusal):
    for seed, animal in enumerate(["cats", "dogs"]):
        write_video(f"{animal}/1.mp4", noise(40, seed), fps=10)
    usual = [*small_b, "--steps", 1, "--batch", 2, "--workers", 0, "--data"]
    command(*usual, "cats")
    assert "dogs/1.mp4: is not the video that this run began with" in refusal(*usual, "dogs")


def test_a_broken_video_may_be_replaced_before_a_run_resumes(small_b, videos, command):
    usual = [*small_b, "--steps", 2, "--batch", 12, "--workers", 0, "--data", videos]
    command(*usual)
    write_video("videos/broken.mp4", noise(40), fps=10)
    assert "at step 2 of 2" in command(*usual)


@posix_only
def test_nohup_keeps_a_run_going_when_its_terminal_closes(small_b, command, monkeypatch):
    during_step(monkeypatch, 0, lambda net: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "Trained" in command(*small_b, "--steps", 2, "--batch", 2)
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_a_closed_terminal_still_gets_a_checkpoint():
    process, terminal = os.forkpty()
    if not process:
        os.execl(sys.executable, sys.executable, ROOT / "train.py", "--batch=2", "--device=cpu")
    log = Path("runs/toy/log.jsonl")
    while not (log.exists() and log.stat().st_size):
        time.sleep(0.01)
    os.close(terminal)
    os.waitpid(process, 0)
    assert 0 < step_of("runs/toy") < train.TOY.steps


@pytest.mark.parametrize("text", ['{"step": 1, "loss": 0.5}\n', "my notes"])
def test_someone_elses_log_is_left_alone(small_b, refusal, text):
    small_b += ["--steps", 1, "--batch", 2]
    Path("log.jsonl").write_text(text)
    assert "log.jsonl: exists, and is not our log" in refusal(*small_b, "--out", ".")
    assert Path("log.jsonl").read_text() == text


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_without_locks_serves_both_stages(small_b, command, monkeypatch, code):
    failing = mock.Mock(side_effect=OSError(code, os.strerror(code)))
    monkeypatch.setattr(files.filelock.FileLock, "acquire", failing)
    command(*small_b, "--steps", 1, "--batch", 2)
    command("surprise.py", "--data", write_images("v", noise(16)), "--out", "s.jsonl")
    assert step_of("runs/B") == 1 and len(read_lines("s.jsonl")) == 1


def test_a_run_starts_from_the_weights_that_it_is_given(tiny, command, refusal, inputs):
    start, usual = model.load(tiny), ["train.py", "--init", tiny.parent, "--steps", 1, "--batch", 2]
    command(*usual, "--lr", 6.25e-5, "--resolution", 24, "--frames", 8, "--fps", 2, *EXACT)
    [row], [(videos, drawn)] = read_lines("runs/tiny-tuned/log.jsonl"), inputs
    assert videos.shape == (2, 8, 24, 24, 3) and row["lr"] == pytest.approx(2e-5)
    assert row["loss"] == pytest.approx(start(videos, drawn)[0].mean().item())
    tuned = model.load("runs/tiny-tuned")
    assert (tuned.config.resolution, tuned.config.frames, tuned.config.fps) == (24, 8, 2)
    moved = tuned.encoder.embed.weight - start.encoder.embed.weight
    assert moved.abs().max().item() == pytest.approx(2e-5, rel=0.05)  # AdamW's first step is lr

    assert "has a size and a target of its own" in refusal(*usual, "--size", "L")
    assert "must be a multiple of 8" in refusal(*usual, "--resolution", 20)
    command(*usual, "--out", "again")
    save_tiny(tiny, seed=1)
    assert "holds another run (init" in refusal(*usual, "--out", "again")


def test_one_encoder_that_serves_as_two_becomes_two_when_it_is_trained(command):
    net = model.VJEPA(TINY)
    net.target_encoder = net.encoder
    model.save(net, "tied.pt")
    command("train.py", "--init", "tied.pt", "--steps", 1, "--batch", 2, "--out", "run")
    tuned = model.load("run")
    lag = tuned.target_encoder.embed.bias / tuned.encoder.embed.bias  # both were 0
    torch.testing.assert_close(lag, torch.full([24], 0.002))


@pytest.mark.slow
def test_one_process_that_fails_alone_ends_the_job_at_once():
    Path("failing.py").write_text(
        "import os, torch, train\n"
        "from common import cli\n"
        "if os.environ['RANK'] == '1':\n"
        "    torch.distributed.destroy_process_group = lambda: __import__('time').sleep(999)\n"
        "    train.sample_of = lambda targets: torch.empty(2**55)\n"
        "cli.run(train.main)\n"
    )
    process = launch(Path("failing.py").absolute(), "--device", "cpu", torchrun=processes(2))
    assert "error: out of memory; lower --micro-batch" in process.communicate(timeout=100)[0]
    assert process.returncode


@pytest.mark.slow
def test_processes_stop_together_when_one_of_them_is_asked_to():
    process = launch("train.py", "--batch", 4, "--steps", 5000, torchrun=processes(2))
    wait_for_step(process, "runs/toy", 1)
    os.kill(children(process)[-1], signal.SIGUSR1)
    output = process.communicate(timeout=100)[0]
    assert output.count(f"stopped at step {step_of('runs/toy')};") == 1


def test_boxes_have_a_toy_recipe_of_their_own_and_other_sizes_keep_the_papers():
    def recipe(size, mask):
        return train.choose_recipe(argparse.Namespace(mask=mask, lr=None), model.SIZES[size])

    assert recipe("toy", "boxes") == train.TOY_BOXES != replace(train.TOY, mask="boxes")
    assert recipe("toy", None) == train.TOY and recipe("L", None) == train.PAPER
    assert recipe("L", "boxes") == replace(train.PAPER, mask="boxes")


@pytest.mark.parametrize(("mask", "strongest"), [("future", 1.2), ("boxes", 0.8)])
def test_the_recipe_sets_the_noise_of_the_training_clips(command, mask, strongest):
    with mock.patch.object(clips.toy, "add_noise", wraps=clips.toy.add_noise) as add_noise:
        command("train.py", "--mask", mask, "--steps", 3)
    strengths = [call.args[1] for call in add_noise.call_args_list]
    assert 0.9 * strongest < max(strengths) < strongest


def test_the_logs_seconds_agree_with_its_speed(command):
    command("train.py", "--mask", "boxes", "--steps", 2, "--batch", 3)
    rows = read_lines("runs/toy/log.jsonl")
    assert [row["seconds"] * row["clips_per_second"] for row in rows] == pytest.approx([3, 3])
