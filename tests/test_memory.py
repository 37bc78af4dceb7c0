"""The default micro-batch fits 24 GB, by a count of every tensor of a step that is never run."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import TINY
from torch._subclasses import FakeTensorMode
from torch.distributed import HashStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import masks
import model
import train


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


@pytest.mark.parametrize("size, side", [("B", 224), ("L", 224), ("H", 224), ("L", 384)])
def test_the_default_micro_batch_fits_24_gb(size, side, monkeypatch):
    config = replace(model.SIZES[size], resolution=side)
    micro_batch, checkpointing = train.fit_in_memory(config)
    peak = peak_bytes(config, micro_batch, checkpointing, monkeypatch)
    assert 8e9 < peak < 22e9  # CUDA itself, and gaps between tensors, need the rest
    assert checkpointing == (size == "H" or side > 224)


def test_without_checkpointing_h_gets_the_least_that_there_is():
    assert train.fit_in_memory(model.SIZES["H"], checkpointing=False) == (1, False)


@pytest.mark.parametrize("side, asked", [(384, False), (224, True)])
def test_it_fits_too_when_the_user_chooses_about_checkpointing(side, asked, monkeypatch):
    config = replace(model.SIZES["L"], resolution=side)
    micro_batch, checkpointing = train.fit_in_memory(config, asked)
    assert checkpointing == asked
    assert 8e9 < peak_bytes(config, micro_batch, asked, monkeypatch) < 22e9


def test_under_ddp_the_gradients_take_no_memory_beside_its_buckets():
    torch.distributed.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    net, storages = model.VJEPA(TINY), []
    learned = [weight for weight in net.parameters() if weight.requires_grad]

    def micro_batches():
        for _ in range(2):
            yield torch.zeros(1, 16, 16, 16, 3), [masks.future(TINY.grid(16, 16), 8)]
            storages.append({weight.grad.untyped_storage().data_ptr() for weight in learned})

    try:
        learner = train.data_parallel(net)
        for step in range(3):
            train.train_step(learner, [], micro_batches(), 2, train.PAPER, step, torch.float32)
    finally:
        torch.distributed.destroy_process_group()
    assert [len(one) for one in storages] == [1] * 6  # so small a model has a single bucket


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
