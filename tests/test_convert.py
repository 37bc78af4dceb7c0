"""The released architectures, against the official code's outputs and against transformers."""

import errno
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import read_lines, reference, write_official
from media import write_images

import model
import surprise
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
    "width, hidden, tokens, grid, expected",
    [
        (1024, 4096, 2, 14, (16, 16, 224, 7.5, "sincos")),
        (1280, 5120, 2, 24, (16, 16, 384, 7.5, "sincos")),
        (1280, 5120, 10, 16, (16, 12, 256, 4, "rope-vjepa2")),
        (1408, 6144, 10, 16, (22, 12, 256, 4, "rope-vjepa2")),
    ],
)
def test_every_released_size_is_recognised(width, hidden, tokens, grid, expected):
    with torch.device("meta"):
        encoder = {
            "embed.weight": torch.empty(width, 3, 2, 16, 16),
            "pos_embed": torch.empty(1, 8 * grid**2, width),
            "body.blocks.0.up.weight": torch.empty(hidden, width),
        }
        predictor = {"embed.weight": torch.empty(384, width)}
    predictor |= {f"mask_tokens.{i}": 0 for i in range(tokens)}
    found = convert.describe(encoder, predictor)
    heads = found.heads, found.predictor_heads
    assert (*heads, found.resolution, found.fps, found.positions) == expected
    assert round(found.mlp_ratio * width) == hidden


def converted(command, source, *flags):
    command("extras/convert.py", source, "--out", f"runs/{source}", *flags)
    return model.load(f"runs/{source}")


def assert_same(one, other):
    assert one.config == other.config
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_resolution_and_rate_come_from_flags_and_never_from_the_name(command):
    for name in ("step384.pt", "given.pt"):
        write_official(2, name)
    assert converted(command, "step384.pt").config.resolution == 256
    config = converted(command, "given.pt", "--resolution", 384, "--fps", 12.5).config
    assert (config.resolution, config.fps) == (384, 12.5)


def test_v_jepa_2_with_the_two_mask_tokens_of_one_data_set(command):
    values, official, frames = reference(2)
    for i in range(2, 10):
        del official["predictor"][f"module.backbone.mask_tokens.{i}"]
    torch.save(official, "own.pt")
    net = converted(command, "own.pt", "--resolution", 64)
    np.testing.assert_allclose(surprise.video_surprise(net, frames), values["surprise"], atol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("prefix", ["", "_orig_mod.module.backbone.", "my_norm.video_blocks."])
def test_any_wrappers_prefix_and_half_precision_change_nothing(command, version, prefix):
    _, official, _ = reference(version)
    plain, wrapped = {}, {}
    for part, weights in official.items():
        plain[part] = {key: tensor.bfloat16().float() for key, tensor in weights.items()}
        wrapped[part] = {
            key.replace("module.backbone.", prefix).replace(".1.", ".1._orig_mod."): t.bfloat16()
            for key, t in weights.items()
        }
    torch.save(plain, "plain.pt")
    torch.save(wrapped, "wrapped.pt")
    assert_same(converted(command, "wrapped.pt"), converted(command, "plain.pt"))


def small_transformers(kind="VJEPA2Model"):
    import transformers

    encoder = dict(hidden_size=24, num_attention_heads=2, num_hidden_layers=1, crop_size=48)
    predictor = dict(pred_hidden_size=24, pred_num_attention_heads=2, pred_num_hidden_layers=1)
    return getattr(transformers, kind)(transformers.VJEPA2Config(**encoder, **predictor))


def test_shards_and_a_classifier_give_the_model_that_they_hold(command, refusal):
    classifier = small_transformers("VJEPA2ForVideoClassification").half()
    classifier.save_pretrained("classifier")
    classifier.vjepa2.save_pretrained("shards", max_shard_size="20KB")
    classifier.vjepa2.float().save_pretrained("plain")
    plain = converted(command, "plain")
    for source in ("classifier", "shards", "plain/model.safetensors"):
        command("extras/convert.py", source, "--out", "out")
        assert_same(model.load("out"), plain)

    first, *_, last = sorted(Path("shards").glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:999])
    assert f"{first}: cannot be read" in refusal("extras/convert.py", "shards")
    first.unlink()
    assert "shards: not a whole V-JEPA" in refusal("extras/convert.py", "shards")


def test_a_folders_original_is_preferred_and_takes_the_folders_config(command):
    small_transformers().save_pretrained("hub")
    Path("hub/original").mkdir()
    write_official(2, "hub/original/model.pth")
    printed = command("extras/convert.py", "hub", "--out", "out")
    assert "one encoder" not in printed and "48 px" in printed
    assert model.load("out").config.width == 128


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
    assert "holed.pt: does not fit" in refusal("extras/convert.py", "holed.pt")


def test_offline_it_reads_the_hugging_face_cache(command, refusal, monkeypatch):
    cached, commit = Path("cache/models--someone--small"), "a" * 40
    small_transformers().save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    assert "checkpoint.pt: vjepa2, 48 px" in command("extras/convert.py", "someone/small")
    assert "someone/absent: not a file here" in refusal("extras/convert.py", "someone/absent")


def test_only_a_file_that_does_not_exist_is_done_without(command, refusal, monkeypatch):
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    def download(name, file):
        if file == "config.json":
            return "snapshot/config.json"
        raise faults.pop(0)

    faults = [
        LocalEntryNotFoundError("Please check your connection"),
        OSError(errno.ENOSPC, "No space left on device"),
        RemoteEntryNotFoundError("404", response=Mock(status_code=404)),
        LocalEntryNotFoundError("A mirror's plain 404"),
    ]
    faults[-1].__cause__ = faults[-2]
    small_transformers().save_pretrained("snapshot")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock())
    assert "check your connection" in refusal("extras/convert.py", "someone/small")
    assert "No space left" in refusal("extras/convert.py", "someone/small")
    assert not huggingface_hub.snapshot_download.called
    assert "only one encoder" in command("extras/convert.py", "someone/small")
    assert "only one encoder" in command("extras/convert.py", "someone/small")
    assert huggingface_hub.snapshot_download.call_count == 2


def test_an_error_in_the_model_keeps_its_traceback(attempt, monkeypatch):
    write_official(2, "whole.pt")
    monkeypatch.setattr(model.Predictor, "__init__", lambda self, config: config.typo)
    assert "Traceback" in attempt("extras/convert.py", "whole.pt").failure


def test_v_jepa_2_1_is_told_that_it_is_not_supported(refusal, monkeypatch):
    from safetensors.torch import save_file

    monkeypatch.delattr(convert, "from_hub")
    embedding = torch.zeros(1, 1, 8)
    torch.save({"ema_encoder": {"module.backbone.video_mod_embed": embedding}}, "renamed.pt")
    Path("folder").mkdir()
    save_file({"encoder.embeddings.video_mod_embed": embedding}, "folder/model.safetensors")
    for source in ("renamed.pt", "folder", "someone/vjepa2.1-vitb-384", "vjepa2_1_vit_base_384"):
        line = refusal("extras/convert.py", source)
        assert source in line and re.search("V-JEPA 2.1.* is not supported", line)

    _, official, _ = reference(2)  # with the usual names of its parts, it is still never converted
    official["encoder"]["module.backbone.video_mod_embed"] = embedding
    torch.save(official, "usual.pt")
    assert "video_mod_embed" in refusal("extras/convert.py", "usual.pt")
