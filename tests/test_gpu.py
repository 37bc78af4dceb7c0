"""What `make gpu` checks on a CUDA card. It sets TEST_DEVICE, without which these are skipped."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import DEVICE, ROOT, launch, processes, read_lines, write_official
from media import write_images, write_video

import masks
import model
import train
from common import devices, scores
from extras import bench

FIND_ACCELERATOR = torch.accelerator.current_accelerator  # conftest hides it from other tests
pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="`make gpu` runs these")
CONFIG = replace(model.SIZES["B"], resolution=112)


@pytest.fixture(autouse=True)
def card_in_view(in_scratch_folder, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", FIND_ACCELERATOR)


def loss_and_gradient(dtype, prepare=lambda net: None):
    device, side = devices.choose_device(DEVICE, small=False), CONFIG.resolution
    torch.manual_seed(0)
    net, clips = model.VJEPA(CONFIG).to(device), torch.randint(256, (2, 16, side, side, 3))
    prepare(net)
    drawn = masks.draw("block", CONFIG.grid(16, side), np.random.default_rng(0))
    with devices.autocast(device, dtype):
        errors, _ = net(clips.to(device), [mask.select(slice(2)).to(device) for mask in drawn])
    errors.mean().backward()
    gradient = [p.grad.flatten() for p in net.parameters() if p.requires_grad]
    return errors.mean().item(), torch.cat(gradient)


def compile_and_checkpoint(net):
    assert devices.can_compile(net.device)
    train.compile_blocks(net)
    net.checkpoint_activations()


@pytest.mark.parametrize("prepare", [lambda net: None, compile_and_checkpoint])
def test_training_in_bfloat16_follows_float32(prepare):
    true_loss, true_gradient = loss_and_gradient(torch.float32)
    loss, gradient = loss_and_gradient(torch.bfloat16, prepare)
    assert loss == pytest.approx(true_loss, rel=0.01)
    assert 0 < (gradient - true_gradient).norm() < 0.2 * true_gradient.norm()


@pytest.mark.parametrize("version", [1, 2])
def test_scoring_in_float16_gives_the_official_codes_values(version, command):
    values, frames = write_official(version, "small.pt")
    command("extras/convert.py", "small.pt")
    flags = ["--resolution", 64, "--dtype", "float16", "--device", DEVICE, "--out", "s.jsonl"]
    assert f"on {DEVICE}" in command("surprise.py", "--data", write_images("v", frames), *flags)
    np.testing.assert_allclose(read_lines("s.jsonl")[0]["surprise"], values["surprise"], atol=3e-4)


def test_a_stopped_run_resumes(attempt, command, monkeypatch):
    usual = ["train.py", "--steps", 6, "--dtype", "float32", "--device", DEVICE, "--out"]
    command(*usual, "whole")

    def interrupted(recipe, step, schedule=train.schedule):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        return schedule(recipe, step)

    with monkeypatch.context() as patch:
        patch.setattr(train, "schedule", interrupted)
        assert "stopped at step 3" in attempt(*usual, "broken").failure
    command(*usual, "broken")
    whole, broken = (
        [row["loss"] for row in read_lines(f"{o}/log.jsonl")] for o in ("whole", "broken")
    )
    assert broken == pytest.approx(whole, abs=1e-4)  # a GPU adds up in no fixed order


def test_the_toy_demo_scores_as_on_a_cpu(command):
    command("train.py", "--device", DEVICE)
    test = ["surprise.py", "--scenes", 150]
    command(*test, "--device", DEVICE, "--dtype", "float16", "--out", "half.jsonl")
    command(*test, "--device", "cpu", "--out", "full.jsonl")
    half, full = ([x["surprise"] for x in read_lines(f"{o}.jsonl")] for o in ("half", "full"))
    np.testing.assert_allclose(half, full, atol=1e-3)
    pairs = scores.pair_up(read_lines("half.jsonl"), "half.jsonl")
    assert np.mean([impossible["avg"] > possible["avg"] for possible, impossible in pairs]) > 0.9


def flop_a_clip(config):
    """Of the blocks' matrices and attention, over many draws of the masks."""
    with torch.device("meta"):
        net = model.VJEPA(config)

    def forward(body, N):
        weights = sum(p.numel() for p in body.parameters() if p.ndim == 2)
        return N * (2 * weights + 4 * N * body.norm.weight.numel() * len(body.blocks))

    grid, learning = config.grid(config.frames, config.resolution), []
    for seed in range(200):
        for context, target in masks.draw("block", grid, np.random.default_rng(seed)):
            K, M = context.shape[1], target.shape[1]
            learning.append(forward(net.encoder.body, K) + forward(net.predictor.body, K + M))
    return forward(net.encoder.body, grid.size) + 3 * sum(learning) / 200


def test_the_headline_command_trains_stops_and_resumes(capsys):
    """Size L on all cards, from video files: your own in the folder VIDEOS, or made-up ones."""
    videos = ROOT / os.environ["VIDEOS"] if os.environ.get("VIDEOS") else Path("videos")
    if not videos.is_absolute():
        ramp = np.add.outer(np.arange(360), np.arange(640))[..., None] * [1, 2, 3]
        first = Path(write_video("videos/0.mp4", [np.uint8(ramp + t) for t in range(300)], 30))
        for number in range(1, 2000):  # too many to be held in memory
            os.link(first, f"videos/{number}.mp4")
    cards, log = torch.cuda.device_count(), Path("runs/L/log.jsonl")
    words = ["--size", "L", "--data", videos, "--steps", 24, "--batch", 192 * cards]

    process = launch("train.py", *words, torchrun=processes(cards))
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 4):
        time.sleep(0.1)
    process.terminate()
    output = process.communicate(timeout=300)[0]
    assert "stopped at step" in output and "blocks compiled" in output, output
    resumed = launch("train.py", *words, torchrun=processes(cards)).communicate(timeout=900)[0]
    assert "Trained" in resumed and "is at step" in resumed, resumed

    lines = read_lines(log)
    assert [line["step"] for line in lines] == list(range(1, 25))
    assert lines[-1]["loss"] < lines[0]["loss"]
    speed, waiting = np.median([[x["clips_per_second"], x["waiting"]] for x in lines[-12:]], 0)
    peak = bench.peak_flops(torch.device("cuda"), torch.bfloat16)
    share = speed * flop_a_clip(model.SIZES["L"]) / cards / peak
    with capsys.disabled():
        print("\n" + next(row for row in output.splitlines() if row.startswith("Training")))
        print(f"{speed:.0f} clips a second, which is {share:.0%} of {peak / 1e12:.0f} TFLOP/s,")
        print(f"in {lines[-1]['peak_gb']:.1f} GB, and with {waiting:.0%} of the time spent waiting")
