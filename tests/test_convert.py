"""The released architectures, against the official code's outputs and against transformers."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import launch, read_lines, reference
from media import write_images

import model
from extras import convert


@pytest.mark.parametrize("version", [1, 2])
def test_surprise_is_the_official_codes(version, command):
    values, official, frames = reference(version)
    torch.save(official | {"epoch": 300}, "small.pth.tar")
    assert "one encoder" not in command("extras/convert.py", "small.pth.tar")
    printed = command(
        "surprise.py", "--data", write_images("v", frames), "--resolution", 64, "--out", "s.jsonl"
    )
    [line] = read_lines("s.jsonl")
    assert "runs/small" in printed
    assert (line["starts"], line["contexts"]) == (values["starts"], values["contexts"])
    np.testing.assert_allclose(line["surprise"], values["surprise"], atol=1e-5, rtol=0)


def test_a_transformers_folder_gives_the_same_encoder_and_predictor(command):
    from transformers import VJEPA2Config, VJEPA2Model

    torch.manual_seed(0)
    encoder = dict(hidden_size=88, num_attention_heads=2, num_hidden_layers=2, mlp_ratio=48 / 11)
    predictor = dict(pred_hidden_size=64, pred_num_attention_heads=2, pred_num_hidden_layers=2)
    theirs = VJEPA2Model(
        VJEPA2Config(crop_size=48, initializer_range=0.2, **encoder, **predictor)
    ).eval()
    theirs.predictor.embeddings.mask_tokens.data.normal_()
    theirs.save_pretrained("hub")
    assert "only one encoder" in command("extras/convert.py", "hub")

    ours = model.load(Path("runs/hub/checkpoint.pt"))
    clip, where = torch.rand(1, 4, 48, 48, 3) * 255, ours.config.grid(4, 48).positions()
    normalised = (clip / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    latents = theirs.encoder(normalised.permute(0, 1, 4, 2, 3)).last_hidden_state
    torch.testing.assert_close(
        ours.target_encoder(*model.tokenise(clip, ours.config)), latents, atol=1e-4, rtol=0
    )
    tokens = torch.arange(18)[None]
    expected = theirs.predictor(latents, [tokens[:, :9]], [tokens[:, 9:]]).last_hidden_state
    torch.testing.assert_close(
        ours.predictor(latents[:, :9], where[:, :9], where[:, 9:], mask_index=1),
        expected,
        atol=1e-4,
        rtol=0,
    )
    assert ours.config.resolution == 48


@pytest.mark.parametrize(
    "name, width, hidden, tokens, grid, expected",
    [
        ("vitl16.pth.tar", 1024, 4096, 2, 14, (16, 16, 224, "sincos")),
        ("vith16-384.pth.tar", 1280, 5120, 2, 24, (16, 16, 384, "sincos")),
        ("384/vith.pt", 1280, 5120, 10, 16, (16, 12, 256, "rope-vjepa2")),
        ("vitg-384.pt", 1408, 6144, 10, 16, (22, 12, 384, "rope-vjepa2")),
    ],
)
def test_every_released_size_is_recognised(name, width, hidden, tokens, grid, expected):
    with torch.device("meta"):
        encoder = {
            "embed.weight": torch.empty(width, 3, 2, 16, 16),
            "pos_embed": torch.empty(1, 8 * grid**2, width),
            "body.blocks.0.up.weight": torch.empty(hidden, width),
        }
        predictor = {"embed.weight": torch.empty(384, width)} | {
            f"mask_tokens.{i}": 0 for i in range(tokens)
        }
    config = convert.describe(encoder, predictor, name)
    assert (config.heads, config.predictor_heads, config.resolution, config.positions) == expected
    assert round(config.mlp_ratio * width) == hidden


def test_bad_sources_are_refused_and_nothing_is_overwritten(tiny, refusal):
    _, official, _ = reference(2)
    torch.save(official, "whole.pt")
    before = tiny.read_bytes()
    assert "holds other weights" in refusal("extras/convert.py", "whole.pt", "--out", tiny.parent)
    assert tiny.read_bytes() == before

    Path("cut.pt").write_bytes(Path("whole.pt").read_bytes()[:9999])
    assert "cut.pt: cut short" in refusal("extras/convert.py", "cut.pt")
    assert "gone.pt: no such file" in refusal("extras/convert.py", "gone.pt")
    torch.save({"encoder": official["encoder"]}, "half.pt")
    assert "half.pt: not a whole V-JEPA" in refusal("extras/convert.py", "half.pt")
    del official["target_encoder"]["module.backbone.norm.bias"]
    torch.save(official, "holed.pt")
    assert "holed.pt: incomplete" in refusal("extras/convert.py", "holed.pt")


def test_offline_it_reads_the_hugging_face_cache():
    from transformers import VJEPA2Config, VJEPA2Model

    encoder = dict(hidden_size=64, num_attention_heads=2, num_hidden_layers=1, crop_size=48)
    predictor = dict(pred_hidden_size=64, pred_num_attention_heads=2, pred_num_hidden_layers=1)
    cached, commit = Path("cache/models--someone--small"), "a" * 40
    VJEPA2Model(VJEPA2Config(**encoder, **predictor)).save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path("cache").absolute())}

    def printed(name):
        return launch("extras/convert.py", name, env=offline).communicate(timeout=200)[0]

    assert "Wrote runs/small/checkpoint.pt: vjepa2, 48 px" in printed("someone/small")
    assert "someone/absent: neither a file here nor a model" in printed("someone/absent")


def test_v_jepa_2_1_is_told_that_it_is_not_supported(refusal, monkeypatch):
    from safetensors.torch import save_file

    monkeypatch.delattr(convert, "from_hub")
    embedding = torch.zeros(1, 1, 8)
    torch.save({"ema_encoder": {"module.backbone.video_mod_embed": embedding}}, "renamed.pt")
    Path("folder").mkdir()
    save_file({"encoder.embeddings.video_mod_embed": embedding}, "folder/model.safetensors")
    for source in ("renamed.pt", "folder", "someone/vjepa2.1-vitb-384", "vjepa2_1_vit_base_384"):
        line = refusal("extras/convert.py", source)
        assert source in line and "is V-JEPA 2.1, which is not supported" in line
