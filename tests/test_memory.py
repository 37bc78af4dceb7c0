"""The default micro-batch fits the card, by a count of every tensor of a step that is never run."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import TINY
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import masks
import model
import train
from common import devices


class Counting(TorchDispatchMode):
    """The bytes of all tensors that are alive, and the most that there were."""

    def __init__(self):
        super().__init__()
        self.seen, self.now, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


def peak_bytes(config, micro_batch, checkpointing, monkeypatch):
    """As on CUDA, where norms work in float32, and with the longest masks of a hundred steps."""
    layer_norm = F.layer_norm
    monkeypatch.setattr(F, "layer_norm", lambda x, *more: layer_norm(x.float(), *more))
    monkeypatch.setattr(model, "normalise", lambda pixels: pixels.float())
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    grid = config.grid(config.frames, config.resolution)
    drawn = [masks.draw("block", grid, np.random.default_rng(step)) for step in range(100)]
    longest = max(drawn, key=lambda two: sum(3 * m.context.numel() + m.target.numel() for m in two))
    with torch.device("meta"):
        net = model.VJEPA(config)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = {name: torch.empty(weight.shape) for name, weight in net.state_dict().items()}
        net.load_state_dict(fake, assign=True)
        if checkpointing:
            net.checkpoint_activations()
        clips = torch.empty(micro_batch, config.frames, *[config.resolution] * 2, 3)
        rows = [[torch.empty(micro_batch, x.shape[1], dtype=int) for x in m] for m in longest]
        with Counting() as count:
            with torch.autocast("cpu"):
                errors, _ = net(clips, [masks.Mask(*two) for two in rows])
            learned = [weight for weight in net.parameters() if weight.requires_grad]
            for weight in learned:  # from the micro-batch before; they were there all along
                weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
            errors.mean().backward()
    weights = sum(weight.numel() for weight in net.parameters())
    gradients_and_moments = 3 * sum(weight.numel() for weight in learned)
    return 4 * (weights + gradients_and_moments) + count.peak


def choice(monkeypatch, config, gigabytes, asked=None, kind="cuda", dtype=torch.bfloat16):
    """The micro-batch and the checkpointing that train.py would choose on such a device."""
    monkeypatch.setattr(devices, "capacity", lambda device: gigabytes * 1e9)
    with torch.device("meta"):
        net = model.VJEPA(config)
    fit, checkpointing = devices.fit_in_memory(
        net, config.activations, torch.device(kind), dtype, asked
    )
    return min(fit, masks.GROUP), checkpointing


@pytest.mark.slow
@pytest.mark.parametrize(
    "size, side, gigabytes, asked, checkpointing",
    [
        ("B", 224, 16, None, False),
        ("L", 224, 16, None, True),
        ("B", 224, 24, None, False),
        ("L", 224, 24, None, False),
        ("H", 224, 24, None, True),
        ("L", 384, 24, None, True),
        ("L", 384, 24, False, False),
        ("L", 224, 24, True, True),
        ("L", 224, 40, None, False),
        ("H", 224, 40, None, False),
        ("H", 224, 80, None, False),
    ],
)
def test_the_default_micro_batch_fits(size, side, gigabytes, asked, checkpointing, monkeypatch):
    config = replace(model.SIZES[size], resolution=side)
    micro_batch, chosen = choice(monkeypatch, config, gigabytes, asked)
    peak = peak_bytes(config, micro_batch, chosen, monkeypatch)
    assert 1 / 3 < peak / gigabytes / 1e9 < 11 / 12  # CUDA itself, and gaps, need the rest
    assert chosen == checkpointing


def test_a_large_card_gets_whole_groups_and_a_small_one_the_least_that_there_is(monkeypatch):
    assert choice(monkeypatch, model.SIZES["L"], 80) == (24, False)
    assert choice(monkeypatch, model.SIZES["H"], 24, asked=False) == (1, False)
    assert choice(monkeypatch, model.SIZES["L"], 16, kind="mps", dtype=torch.float32)[1]


def test_all_processes_choose_for_the_smallest_card(monkeypatch):
    alone = choice(monkeypatch, model.SIZES["L"], 24)
    monkeypatch.setattr(devices, "gather", lambda mine: [mine, 24e9])
    assert choice(monkeypatch, model.SIZES["L"], 80) == alone


def test_under_ddp_the_gradients_take_no_memory_beside_its_buckets(command, monkeypatch):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore("store", 1), rank=0, world_size=1
    )
    monkeypatch.setattr(devices, "DISTRIBUTED", True)
    update, storages = train.update, []

    def watched(net, *more):
        learned = [weight for weight in net.parameters() if weight.requires_grad]
        storages.append({weight.grad.untyped_storage().data_ptr() for weight in learned})
        return update(net, *more)

    monkeypatch.setattr(train, "update", watched)
    monkeypatch.setitem(model.SIZES, "B", TINY)
    try:
        command("train.py", "--size", "B", "--steps", 3, "--batch", 2, "--micro-batch", 1)
    finally:
        torch.distributed.destroy_process_group()
    assert [len(one) for one in storages] == [1] * 3  # so small a model has a single bucket


def test_activation_checkpointing_changes_nothing_but_the_work(command, monkeypatch):
    monkeypatch.setitem(model.SIZES, "B", TINY)
    forward, calls = model.Block.forward, []
    monkeypatch.setattr(model.Block, "forward", lambda *args: calls.append(1) or forward(*args))
    usual = ["train.py", "--size", "B", "--steps", 2, "--batch", 2, "--out"]
    command(*usual, "plain")
    assert len(calls) == 2 * (1 + 4)  # a step has the target encoder, and two masks of two networks
    command(*usual, "again", "--activation-checkpointing")
    assert len(calls) == 10 + 2 * (1 + 2 * 4)
    plain, again = (model.load(out).state_dict() for out in ("plain", "again"))
    torch.testing.assert_close(again, plain, atol=0, rtol=0)
