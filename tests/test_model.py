import copy
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import TINY, posix_only, save_tiny
from hypothesis import given
from hypothesis import strategies as st

import masks
import model
from common.cli import BadInput


@pytest.mark.parametrize("size, millions", [("B", 115), ("L", 405), ("H", 842)])
def test_encoders_have_the_papers_sizes(size, millions):
    with torch.device("meta"):
        encoder = model.Encoder(model.SIZES[size])
    assert round(sum(p.numel() for p in encoder.parameters()) / 1e6) == millions


def predictions(net, clips, mask):
    seen = []
    hook = net.predictor.register_forward_hook(lambda module, inputs, output: seen.append(output))
    errors, _ = net(clips, [mask])
    hook.remove()
    return seen[0], errors


@given(st.integers(1, 9), st.integers(1, 7), st.sampled_from(["rope", "rope-vjepa2", "sincos"]))
def test_the_future_cannot_reach_the_prediction(side, steps, positions):
    torch.manual_seed(0)
    net = model.VJEPA(replace(TINY, positions=positions, init_std=0.2))
    context, clips = 2 * steps, torch.rand(1, 16, 8 * side, 8 * side, 3) * 255
    mask = masks.future(net.config.grid(16, 8 * side), context)
    other_future, other_past = clips.clone(), clips.clone()
    other_future[:, context:] = 0
    other_past[:, context - 1, -1, -1] += 200  # the very last pixel that may be seen
    prediction, error = predictions(net, clips, mask)
    assert torch.equal(predictions(net, other_future, mask)[0], prediction)
    assert (predictions(net, other_future, mask)[1] - error).abs() > 1e-5  # the targets do see it
    assert (predictions(net, other_past, mask)[0] - prediction).abs().max() > 1e-5


@pytest.mark.parametrize("resolution", [16, 112, 224, 256, 384])
@pytest.mark.parametrize("context", [2, 6, 14])
def test_past_and_future_split_between_frames(resolution, context):
    frame_numbers = torch.arange(16.0).view(1, 16, 1, 1, 1).expand(1, 16, resolution, resolution, 3)
    reds = (model.tokenise(frame_numbers, model.SIZES["L"])[0][..., ::3] * 0.229 + 0.485) * 255
    seen, hidden = masks.future(model.SIZES["L"].grid(16, resolution), context)
    assert model.take(reds, seen).round().unique().tolist() == list(range(context))
    assert model.take(reds, hidden).round().unique().tolist() == list(range(context, 16))
    assert seen.numel() + hidden.numel() == reds.shape[1]


def test_rope_is_a_complex_rotation_for_each_axis():
    x, where = torch.randn(1, 1, 1, 64), torch.tensor([[[3.0, 5, 7]]])
    angles = [p * 10_000 ** (-2 * i / 20) for p in (3, 5, 7) for i in range(10)] + [0, 0]
    expected = torch.complex(x[..., :32], x[..., 32:]) * torch.exp(1j * torch.tensor(angles))
    turned = model.rotate(x, *model.rope_table(where, 64, model.SIZES["L"]))
    torch.testing.assert_close(turned, torch.cat([expected.real, expected.imag], dim=-1))


def test_both_ways_of_computing_attention_agree():
    block, x = model.Block(24, 2, 48, "swiglu"), torch.randn(1, 200, 24)
    doubled = block(
        x.repeat(1, 2, 1), None
    )  # a long sequence; showing each token twice changes nothing
    torch.testing.assert_close(doubled[:, :200], block(x, None))


def test_the_target_trails_the_encoder_and_gets_no_gradient():
    net = model.VJEPA(TINY)
    net(torch.rand(2, 16, 16, 16, 3) * 255, [masks.future(TINY.grid(16, 16), 4)])[
        0
    ].sum().backward()
    assert all(p.grad is None for p in net.target_encoder.parameters())
    assert all(p.grad is not None for p in net.encoder.parameters())
    net.encoder.embed.bias.data.fill_(10)
    net.update_target(0.9)
    torch.testing.assert_close(net.target_encoder.embed.bias, torch.ones(24))


def test_the_pixel_loss_is_videomaes():
    net, clips = model.VJEPA(replace(TINY, target="pixels")), torch.rand(1, 4, 8, 8, 3) * 255
    prediction, error = predictions(net, clips, masks.future(masks.Grid(2, 1, 1), 2))
    pixels = clips[0, 2:].reshape(-1, 3) / 255
    target = (pixels - pixels.mean(0)) / (pixels.std(0) + 1e-6)
    assert error.item() == pytest.approx(
        (prediction.flatten() - target.flatten()).square().mean().item(), 1e-4
    )
    assert not list(net.target_encoder.parameters())


def test_the_raw_pixel_loss_is_the_squared_error():
    net, clips = model.VJEPA(replace(TINY, target="raw-pixels")), torch.rand(1, 4, 8, 8, 3) * 255
    prediction, error = predictions(net, clips, masks.future(masks.Grid(2, 1, 1), 2))
    target = (clips[0, 2:] / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    torch.testing.assert_close(
        error[0, 0], (prediction.flatten() - target.flatten()).square().mean()
    )


def test_deeper_blocks_start_smaller():
    block = model.VJEPA(replace(TINY, width=96, depth=8)).encoder.body.blocks[7]
    assert block.qkv.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert block.down.weight.std().item() == pytest.approx(0.02 / math.sqrt(16), rel=0.05)


def test_a_checkpoint_holds_the_model(tiny):
    assert {"format", "config", *model.PARTS} <= torch.load(tiny, weights_only=True).keys()
    torch.manual_seed(0)
    torch.testing.assert_close(
        model.load(str(tiny.parent)).state_dict(), model.VJEPA(model.load(tiny).config).state_dict()
    )


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda c: c["predictor"].pop("mask_tokens"), "Missing key"),
        (lambda c: c["encoder"].update(extra=torch.ones(1)), "Unexpected key"),
        (lambda c: c["target_encoder"].update({"embed.bias": torch.ones(1)}), "size mismatch"),
        (lambda c: c.pop("format"), "not a peekaboo V-JEPA"),
        (lambda c: c.update(format=2), "format 2"),
    ],
)
def test_loading_is_strict(tiny, refusal, damage, cause):
    checkpoint = torch.load(tiny)
    damage(checkpoint)
    torch.save(checkpoint, "bad.pt")
    line = refusal("surprise.py", "--checkpoint", "bad.pt")
    assert "bad.pt" in line and cause in line


def test_a_truncated_checkpoint_is_refused(tiny):
    Path("cut.pt").write_bytes(tiny.read_bytes()[:-100])
    with pytest.raises(BadInput, match="cut.pt: cut short"):
        model.load(Path("cut.pt"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@posix_only
def test_a_full_disk_leaves_the_old_checkpoint(tiny):
    before = tiny.read_bytes()
    tiny.with_name("checkpoint.pt.partial").symlink_to("/dev/full")
    with pytest.raises(BadInput, match="No space left|disk full"):
        model.save(model.VJEPA(TINY), tiny)
    assert tiny.read_bytes() == before and list(tiny.parent.iterdir()) == [tiny]


def test_loaded_weights_do_not_follow_their_file(tiny):
    net, original = model.load(tiny), copy.deepcopy(model.load(tiny).state_dict())
    shutil.copyfile(save_tiny("other.pt", seed=1), tiny)  # in place, as cp does it
    torch.testing.assert_close(net.state_dict(), original, atol=0, rtol=0)


def test_a_file_that_changes_while_it_is_read_is_refused(tiny, monkeypatch):
    deepcopy = copy.deepcopy
    monkeypatch.setattr(copy, "deepcopy", lambda *args: os.utime(tiny, (1, 1)) or deepcopy(*args))
    with pytest.raises(BadInput, match="changed while it was being read"):
        model.load(tiny)
