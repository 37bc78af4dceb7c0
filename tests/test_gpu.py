"""What `make gpu` checks on a card. On a CPU the same checks run at tiny sizes."""

import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import DEVICE, TINY, read_lines, write_official
from media import write_images

import masks
import model
import train
from common import devices, scores

FIND_ACCELERATOR = torch.accelerator.current_accelerator  # conftest hides it from other tests
ON_A_CARD = DEVICE != "cpu"
CONFIG = replace(model.SIZES["B"], resolution=112) if ON_A_CARD else replace(TINY, resolution=24)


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
    if not devices.has_compiler(net.device):
        pytest.skip("torch.compile finds no compiler")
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
    command("train.py", "--device", DEVICE, *([] if ON_A_CARD else ["--steps", 3]))
    test = ["surprise.py", "--scenes", 150 if ON_A_CARD else 3]
    command(*test, "--device", DEVICE, "--dtype", "float16", "--out", "half.jsonl")
    command(*test, "--device", "cpu", "--out", "full.jsonl")
    half, full = ([x["surprise"] for x in read_lines(f"{o}.jsonl")] for o in ("half", "full"))
    np.testing.assert_allclose(half, full, atol=1e-3)
    if ON_A_CARD:  # it has had the whole training
        pairs = scores.pair_up(read_lines("half.jsonl"), "half.jsonl")
        averages = [[np.min(line["surprise"], axis=0).mean() for line in pair] for pair in pairs]
        assert np.mean([impossible > possible for possible, impossible in averages]) > 0.9
