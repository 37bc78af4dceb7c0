"""One pair's figure, and the toy's animation."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import read_lines, save_tiny
from media import noise, write_video
from PIL import Image

import model
import surprise
from data import testsets
from extras import show


@pytest.mark.slow
def test_a_pair_is_shown_with_the_commands_verdict(command, refusal):
    save_tiny("runs/toy/checkpoint.pt", name="toy")
    command("surprise.py", "--scenes", 1, "--out", "s.jsonl")
    possible, impossible = (
        np.min(line["surprise"], 0).mean() for line in read_lines("s.jsonl")[2:]
    )
    printed = command("extras/show.py", "--pair", "permanence/visible/00/B", "--out", ".")
    assert f"The verdict is {'right' if impossible > possible else 'wrong'}" in printed
    [figure] = Path().glob("toy*/permanence_visible_00_B*.png")
    assert Image.open(figure).width > 1000 and Image.open(figure.with_suffix(".gif")).n_frames == 16
    assert "has no pair named x; its first is" in refusal("extras/show.py", "--pair", "x")


def test_what_cannot_be_shown_gets_one_line(tiny, refusal):
    write_video("alone.mp4", noise(40), fps=10)
    assert "has no pairs" in refusal("extras/show.py", "--data", "alone.mp4")
    assert "needs a toy model" in refusal("extras/show.py", "--data", "alone.mp4", "--animate")


def test_the_sheet_needs_no_model(command):
    command("extras/show.py", "--sheet")
    assert Image.open("figures/conditions.png").width > 1000


@pytest.mark.slow
def test_the_animation_has_every_frame_of_its_scenes(command):
    save_tiny("runs/toy/checkpoint.pt", name="toy")
    command("extras/show.py", "--animate", "--out", "out")
    assert Image.open("out/surprise.gif").n_frames == 3 * 16


@pytest.mark.slow
def test_the_animation_draws_the_difference_of_the_two_maps_when_and_where_it_is(monkeypatch):
    possible = torch.rand(4, 3, 3, generator=torch.manual_seed(0))
    impossible = possible.clone()
    impossible[2, 0, 1] += 1
    maps, figures, figure = iter([possible, impossible]), [], show.Figure
    monkeypatch.setattr(surprise, "surprise_map", lambda *_: next(maps))
    monkeypatch.setattr(
        show, "Figure", lambda *a, **k: figures.append(figure(*a, **k)) or figures[0]
    )

    videos = testsets.toy_test(1002, noise=1)
    films = [next(videos).source, next(videos).source]
    net, hot = model.VJEPA(model.SIZES["toy"]), []
    for time, _ in enumerate(show.play(net, torch.zeros(96, 600), films, "")):
        heat = figures[0].axes[2].images[1].get_array()[..., 3]
        hot += [(time, *cell) for cell in np.argwhere(heat).tolist()]
    assert hot == [(12, 0, 1), (13, 0, 1)]  # the third time step after a context of 8 frames
    for line, errors in zip(figures[0].axes[4].lines, [possible, impossible]):
        assert line.get_ydata() == pytest.approx(errors.mean(dim=(1, 2)).tolist())


def test_the_decoder_gives_back_the_frames_where_the_prediction_is_their_pixels(monkeypatch):
    net = model.VJEPA(replace(model.SIZES["toy"], target="raw-pixels"))
    monkeypatch.setattr(net, "predict", lambda patches, _, mask, **__: patches[:, mask.target[0]])
    clip = next(testsets.toy_test(1002, noise=1)).source.pixels(30)[show.WINDOW]
    decoded = show.expectation(net, clip, show.fit_decoder(net))
    assert (decoded.int() - clip[show.CONTEXT :]).abs().max() <= 2
