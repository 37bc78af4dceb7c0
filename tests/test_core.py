"""The heart of the design, through the commands, against by_hand.py."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import by_hand
import numpy as np
import pytest
import torch
from conftest import TINY, finish, launch, processes, read_lines, write_official
from media import noise, write_images
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import model
import probe

CONFIG = replace(TINY, resolution=24, init_std=0.2, depth=2)


def scramble(net):
    """Make the two encoders differ, and the two mask tokens, so that no mix-up goes unseen."""
    generator = torch.Generator().manual_seed(0)
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return net


@pytest.fixture
def watched(command, monkeypatch):
    """Train with the paper's recipe. Gives each step's weights, input and gradient."""
    monkeypatch.setitem(model.SIZES, "B", CONFIG)
    steps, nets = [], []

    def before_forward(module, inputs):
        if isinstance(module, model.VJEPA):
            nets[:] = nets or [scramble(module)]
            weights = by_hand.doubles(module.state_dict())
            steps.append(SimpleNamespace(weights=weights, clips=inputs[0], masks=inputs[1]))

    def before_update(*_):
        learned = [(name, p) for name, p in nets[0].named_parameters() if p.grad is not None]
        steps[-1].gradient = {name: p.grad.double() for name, p in learned}

    def run(*flags):
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(before_forward))
            hooks.enter_context(register_optimizer_step_pre_hook(before_update))
            command("train.py", "--size", "B", "--batch", 2, "--dtype", "float32", *flags)
        for step, row in zip(steps, read_lines("runs/B/log.jsonl"), strict=True):
            step.loss = row["loss"]
        return steps

    return run


@pytest.fixture
def precisions():
    """The types that linear layers have put out."""
    found = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            found.add(output.dtype)

    with register_module_forward_hook(note):
        yield found


def loss_and_gradient(step):
    errors = [
        by_hand.error(step.weights, CONFIG, clip, context.tolist(), target.tolist(), mask_token)
        for mask_token, mask in enumerate(step.masks)
        for clip, context, target in zip(step.clips, *mask, strict=True)
    ]
    assert len(errors) == 4  # two clips, under two masks each
    loss = sum(errors) / 4
    loss.backward()
    return loss.item(), {name: w.grad for name, w in step.weights.items() if w.grad is not None}


def joined(gradient, part=""):
    return torch.cat(
        [gradient[name].flatten() for name in sorted(gradient) if name.startswith(part)]
    )


def test_each_steps_loss_and_gradient_are_those_of_eq_s1(watched):
    for step in watched("--steps", 2):
        loss, gradient = loss_and_gradient(step)
        assert step.loss == pytest.approx(loss, abs=1e-5)
        torch.testing.assert_close(step.gradient, gradient, atol=1e-6, rtol=1e-3)
        assert step.gradient["predictor.mask_tokens"].abs().amax(dim=1).min() > 1e-4


def test_the_loop_moves_the_target_by_the_ema(watched):
    steps = watched("--steps", 3)
    # Table S1: from 0.998 to 1 along a line, which is planned for 1.25 times the 3 steps.
    for before, after, momentum in zip(steps, steps[1:], [0.998, 0.998 + 0.002 / 3.75]):
        for name in (name for name in before.weights if name.startswith("encoder.")):
            target = before.weights[f"target_{name}"]
            expected = momentum * target + (1 - momentum) * after.weights[name]
            torch.testing.assert_close(after.weights[f"target_{name}"], expected, atol=2e-7, rtol=0)


def test_each_network_is_clipped_on_its_own_and_only_after_the_warm_up(watched, monkeypatch):
    distance = model.VJEPA.distance
    monkeypatch.setattr(model.VJEPA, "distance", lambda *args: 1000 * distance(*args))
    for number, step in enumerate(watched("--steps", 10)[:3]):  # the warm-up is 1.33 steps
        gradient = loss_and_gradient(step)[1]
        for part in ("encoder.", "predictor."):
            whole = 1000 * joined(gradient, part)
            assert whole.norm() > 50
            expected = whole if number < 2 else whole * 10 / whole.norm()
            assert (joined(step.gradient, part) - expected).norm() < 1e-3 * expected.norm()


def test_training_in_bfloat16_follows_the_true_gradient(watched, precisions):
    [step] = watched("--steps", 1, "--dtype", "bfloat16")
    loss, gradient = loss_and_gradient(step)
    assert precisions == {torch.bfloat16} and step.loss == pytest.approx(loss, rel=0.01)
    assert (joined(step.gradient) - joined(gradient)).norm() < 0.2 * joined(gradient).norm()
    saved = torch.load("runs/B/checkpoint.pt")
    assert {weight.dtype for weight in saved["encoder"].values()} == {torch.float32}


def test_scoring_in_float16_gives_the_reference_values(command, precisions):
    values, frames = write_official(2, "small.pt")
    command("extras/convert.py", "small.pt")
    flags = ["--resolution", 64, "--dtype", "float16", "--out", "s.jsonl"]
    command("surprise.py", "--data", write_images("v", frames), *flags)
    assert precisions == {torch.float16}
    np.testing.assert_allclose(read_lines("s.jsonl")[0]["surprise"], values["surprise"], atol=2e-4)


def test_scoring_predicts_from_the_encoder_and_compares_with_the_target_encoder(command):
    net, frames = scramble(model.VJEPA(CONFIG)), noise(16, size=(24, 24))
    model.save(net, Path("net.pt"))
    flags = ["--checkpoint", "net.pt", "--contexts", 6, "--out", "s.jsonl"]
    command("surprise.py", "--data", write_images("v", frames), *flags)
    weights, tokens = by_hand.doubles(net.state_dict()), list(range(72))
    expected = by_hand.error(weights, CONFIG, torch.tensor(frames), tokens[:27], tokens[27:], 0)
    assert read_lines("s.jsonl")[0]["surprise"] == [[pytest.approx(expected.item(), abs=1e-5)]]


def test_probes_read_the_encoder():
    net, clip = scramble(model.VJEPA(CONFIG)), torch.tensor(noise(4, size=(24, 24)))
    weights = by_hand.doubles(net.state_dict())
    latents = by_hand.encode(weights, CONFIG, "encoder", *by_hand.tokens(clip, 8)).detach()
    expected = latents.view(2, 9, -1).mT.flatten(1)  # a time step's nine cells, side by side
    np.testing.assert_allclose(probe.encode(net, clip[None]), expected, atol=1e-4)


def test_swiglu_is_the_papers_mlp():
    assert {model.SIZES[size].mlp for size in "BLH"} == {"swiglu"}
    block, x = scramble(model.Encoder(CONFIG)).body.blocks[0], torch.randn(5, 24)
    expected = by_hand.swiglu(by_hand.doubles(block.state_dict()), "", x.double())
    torch.testing.assert_close(block.mlp(x), expected.float())


COMPILING = """
import functools, json, os, pathlib, torch, conftest, model, train

graphs = []

def backend(graph, inputs):
    graphs.append(graph.code)
    pathlib.Path(f"graphs{os.environ['RANK']}.json").write_text(json.dumps(graphs))
    return graph.forward

torch.compiler.set_stance(force_backend=backend)
model.SIZES["B"] = conftest.TINY
# As at full size, a block's gradients fill several of DDP's buckets.
train.DDP.__init__ = functools.partialmethod(train.DDP.__init__, bucket_cap_mb=0.004)
train.main()
"""


@pytest.mark.slow
def test_compiled_blocks_under_ddp_give_the_gradient_of_plain_ones(command, monkeypatch):
    monkeypatch.setitem(model.SIZES, "B", TINY)
    flags = ["--size", "B", "--steps", 2, "--batch", 528, "--micro-batch", 24, "--dtype", "float32"]
    flags += ["--resolution", 32]  # room for masks of many lengths
    Path("compiling.py").write_text(COMPILING)
    finish(launch(Path("compiling.py").absolute(), *flags, "--out", "two", torchrun=processes(2)))
    with torch.compiler.set_stance("force_eager"):
        command("train.py", *flags, "--out", "one")

    states = [
        torch.load(f"{out}/checkpoint.pt")["optimizers"][0]["state"] for out in ("one", "two")
    ]
    torch.testing.assert_close(*states, atol=1e-6, rtol=0)
    for rank in (0, 1):
        blocks = [
            code for code in json.loads(Path(f"graphs{rank}.json").read_text()) if "norm" in code
        ]
        # Each graph is a whole block, and 44 pairs of masks have not each needed their own.
        assert 0 < len(blocks) <= 6 and all(code.count(".linear(") == 4 for code in blocks)
