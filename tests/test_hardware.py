"""Choosing the device and the precision."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from media import noise, write_images
from test_comparisons import save_videomae

from common import devices
from common.cli import BadInput


def test_a_toy_on_a_mac_defaults_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert devices.choose_device(None, small=True).type == "cpu"
    assert devices.choose_device(None, small=False).type == "mps"
    assert not devices.can_compile(torch.device("mps"))


def test_a_card_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(devices, "DRIVER", Path())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # as SLURM does
    for asked in (None, "cuda"):
        with pytest.raises(BadInput, match="update the driver"):
            devices.choose_device(asked, small=True)
    assert devices.choose_device("cpu", small=True).type == "cpu"
    monkeypatch.setattr(torch.version, "cuda", None)  # the torch for CPUs
    assert devices.choose_device(None, small=True).type == "cpu"


def test_apples_gpu_trains_in_float32_unless_asked():
    assert devices.training_dtype(None, torch.device("mps")) == torch.float32
    assert devices.training_dtype("bfloat16", torch.device("mps")) == torch.bfloat16


def test_every_command_that_runs_a_model_takes_the_device_and_prints_it(tiny, command, refusal):
    episodes = ROOT / "tests/episodes/tworoom_swm011.h5"
    lewm = ["--data", episodes, "--checkpoint", ROOT / "tests/frozen/lewm", "--out", "s.jsonl"]
    video = ["--data", write_images("v", noise(16))]
    save_videomae("mae", seed=0)
    for words, said in [
        (["train.py", "--steps", 1, "--batch", 2], "1 x cpu"),
        (["surprise.py", *video], "on cpu"),
        (["probe.py", "--data", episodes], "on cpu"),
        (["extras/lewm.py", "surprise", *lewm], "on cpu"),
        (["extras/videomae.py", "--model", "mae", *video], "on cpu"),
    ]:
        assert said in command(*words, "--device", "cpu")
        assert "--device cuda: not on this machine" in refusal(*words, "--device", "cuda")


@pytest.mark.parametrize("wins", [False, True])
def test_either_library_gives_the_same_products(monkeypatch, wins):
    if wins and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(devices, "onednn_wins", lambda: wins)
    x, weight, bias = torch.randn(2, 9, 7)[:, 3:], torch.randn(5, 7), torch.randn(5)
    with torch.inference_mode(), devices.fastest_products(x.device):
        found = F.linear(x, weight, bias)
    torch.testing.assert_close(found, (x.double() @ weight.double().T + bias).float())
