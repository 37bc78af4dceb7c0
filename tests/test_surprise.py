import os
import signal
import time
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import finish, launch, processes, read_lines, save_tiny
from hypothesis import given
from hypothesis import strategies as st
from media import noise, write_images, write_video

import masks
import model
import surprise
from data import own
from data.footage import Protocol, Video


def write_pairs(count, folder="pairs", length=18):
    """Possible videos stand still. Impossible ones flicker."""
    for i in range(count):
        flicker = noise(length, seed=i)
        write_images(f"{folder}/possible/{i}", [flicker[0]] * length)
        write_images(f"{folder}/impossible/{i}", flicker)
    return folder


def curves(path):
    lines = read_lines(path)
    assert len({line["video"] for line in lines}) == len(lines)
    return {line["video"]: torch.tensor(line["surprise"]) for line in lines}


def test_copying_is_the_pixel_error_of_the_last_frame_seen(tiny, command):
    frames = np.zeros((24, 16, 16, 3), np.uint8)
    frames[18:] = 51  # a step of 0.2
    printed = command(
        "surprise.py", "--data", write_images("v", frames), "--copy", "--contexts", 4, 12
    )
    [line] = read_lines(next(tiny.parent.glob("v-*-contexts4_12-copy.jsonl")))
    assert line["starts"] == [0, 2, 4, 6, 8]
    expected = 0.2 * np.array([[0, 0, 2 / 12, 4 / 12, 6 / 12], [0, 0, 2 / 4, 1, 0]])
    np.testing.assert_allclose(line["surprise"], expected, atol=1e-6)
    assert "0.0200  0.0667  frames 6 to 21" in printed  # Avg and Max of the two rows' minimum
    assert next(tiny.parent.glob("v-*.png")).read_bytes().startswith(b"\x89PNG")


def test_own_pairs_are_reported_by_group(tiny, command):
    write_pairs(2, "pairs/right")
    write_pairs(1, "pairs/wrong")
    for old, new in [("possible", "x"), ("impossible", "possible"), ("x", "impossible")]:
        Path("pairs/wrong", old).rename(Path("pairs/wrong", new))
    Path("pairs/right/possible/.DS_Store").touch()
    Path("pairs/right/possible/notes.txt").touch()
    rows = [row.split() for row in command("surprise.py", "--data", "pairs", "--copy").splitlines()]
    assert ["group", "right", "2", "100.0"] in rows and ["group", "wrong", "1", "0.0"] in rows
    assert ["overall", "3", "50.0"] in rows


def test_no_video_in_a_folder_is_passed_over(tiny):
    write_pairs(1, "all/deep/er")
    write_video("all/misc/loose.mp4", noise(2))
    write_images("all", noise(16))
    names = [one.label["video"] for one in own.videos([Path("all")])]
    assert names == ["deep/er/possible/0", "deep/er/impossible/0", "all", "all/misc/loose.mp4"]


def test_own_pairs_go_on_after_a_broken_one_is_replaced(tiny, command):
    write_pairs(2)
    Path("pairs/possible/0/frame9.png").write_text("junk")
    output = launch("surprise.py", "--data", "pairs", torchrun=processes(2)).communicate(
        timeout=100
    )[0]
    [path] = tiny.parent.glob("*.jsonl")
    assert output.count("frame9.png: not a readable") == 1 and len(read_lines(path)) == 2
    command("surprise.py", "--data", write_pairs(2))
    assert len(read_lines(path)) == 4


def test_ordinary_commands_never_share_a_file(tiny, command):
    write_images("a/v", noise(18))
    write_images("b/v", noise(18, seed=1))
    variants = [
        [],
        ["--untrained", 1],
        ["--untrained", 2],
        ["--copy"],
        ["--window", 8],
        ["--data", "b/v"],
    ]
    for variant in variants:
        command("surprise.py", "--data", "a/v", *variant)
    write_images("a/v", noise(18, seed=2))
    command("surprise.py", "--data", "a/v")
    assert len({str(read_lines(path)[0]["surprise"]) for path in tiny.parent.glob("*.jsonl")}) == 7


def test_the_default_is_the_newest_model_that_is_no_toy(command):
    for age, (folder, name) in enumerate([("toy", "toy"), ("new", "L"), ("old", "L")]):
        os.utime(save_tiny(f"runs/{folder}/checkpoint.pt", name=name), (1000 - age,) * 2)
    assert "runs/new/checkpoint.pt" in command(
        "surprise.py", "--data", write_images("v", noise(16))
    )


def test_without_a_checkpoint_it_says_how_to_get_one(refusal):
    for data in ("toy", "intphys"):
        line = refusal("surprise.py", "--data", data)
        assert "train.py" in line and "extras.convert" in line
    assert not Path("downloads").exists()


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--contexts", 3], "--contexts 3 is odd"),
        (["--contexts", 2, 16], "leaves nothing"),
        (["--window", 15], "--window 15 is odd"),
        (["--resolution", 20], "multiple of 8"),
        (["--skip", 0], "--skip"),
        (["--skip", 2], "v: gives 9 frames, fewer than one window of 16"),
        (["--data", "nothing.mp4"], "nothing.mp4: no such"),
        (["--data", "notes.txt"], "notes.txt: not a readable video"),
        (["--data", "runs"], "runs: holds no videos"),
        (["--data", "pairs"], "pairs/possible/1: has no partner"),
        (["--out", "notes.txt"], "notes.txt: exists, and is not a scores file"),
    ],
)
def test_bad_input_gets_one_line(tiny, refusal, flags, cause):
    write_pairs(1)
    write_images("pairs/possible/1", noise(1))
    Path("notes.txt").write_text("words " * 500)
    assert cause in refusal("surprise.py", "--data", write_images("v", noise(18)), *flags)
    assert Path("notes.txt").read_text() == "words " * 500


def test_each_window_is_encoded_once_and_then_let_go(tiny):
    net, targets = model.load(tiny)[0], []
    net.target_encoder.register_forward_hook(
        lambda module, inputs, output: targets.append(len(output))
    )
    [video] = own.videos([write_video("long.mp4", noise(200))])
    made, resize, most_alive = [], video.resize, 0

    def tracked(*args):
        made.append(weakref.ref(frame := np.ascontiguousarray(resize(*args))))
        return frame

    def measure(batch, contexts):
        nonlocal most_alive
        most_alive = max(most_alive, sum(frame() is not None for frame in made))
        return surprise.surprise(net, torch.float32, batch, contexts)

    video.resize = tracked
    [line] = surprise.score(
        measure, Protocol(1, 16, (2, 4, 8), resolution=16), 4, [video], lambda text: None
    )
    assert sum(targets) == len(line["starts"]) == 93
    assert (
        len(made) == 200 and 16 < most_alive <= 16 + 2 * 3 * 4
    )  # three batches of four windows, at most


def test_shared_frames_are_computed_once_and_change_no_score(tiny):
    a, b = noise(40), noise(40, seed=1)
    four = [a, np.r_[a[:20], b[20:]], b, np.r_[b[:20], a[20:]], a[6:]]  # and one that begins late
    videos = own.videos([write_images(f"v{i}", frames) for i, frames in enumerate(four)])
    net, counts = model.load(tiny)[0], {"target_encoder": 0, "predictor": 0}
    protocol = Protocol(1, 16, (4, 10), resolution=16)
    alone = [
        [
            net(surprise.pixels([window]), [masks.future(net.config.grid(16, 16), c)])[0].item()
            for c in (4, 10)
        ]
        for video in videos
        for window in surprise.windows(video, protocol)
    ]
    for part in counts:
        getattr(net, part).register_forward_hook(
            lambda module, inputs, output, part=part: counts.update(
                {part: counts[part] + len(output)}
            )
        )
    for video in videos[:4]:
        video.label["scene"] = "quadruplet"
    lines = surprise.score(
        partial(surprise.surprise, net, torch.float32), protocol, 1, videos, print
    )
    np.testing.assert_allclose(
        np.concatenate([np.transpose(line["surprise"]) for line in lines]), alone, atol=1e-6
    )
    # A and B have 13 windows each. The 7 that span the splice are new in AB and BA. Of those, 1 has the
    # splice within its first 4 frames, and 4 within their first 10.
    assert counts == {"target_encoder": 2 * (13 + 7), "predictor": 2 * (2 * 13 + 1 + 4)}


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40), st.booleans())
def test_resizing_is_torchs_bilinear(height, width, side, square):
    picture = seen = noise(1, size=(height, width))[0]
    if square:
        top, left = (height - (least := min(height, width))) // 2, (width - least) // 2
        seen = picture[top : top + least, left : left + least]
    expected = F.interpolate(
        torch.tensor(seen).permute(2, 0, 1)[None].double(), (side, side), mode="bilinear"
    )
    resized = Video({}, Path(), square=square).resize(picture, side)
    np.testing.assert_allclose(resized, expected[0].permute(1, 2, 0), atol=1e-3)


def test_a_few_scenes_are_taken_from_every_condition(command):
    save_tiny("runs/toy/checkpoint.pt")
    assert "a part of toy: 34 of its 1,500" in command("surprise.py", "--scenes", 17, "--copy")
    lines = read_lines("runs/toy/toy-scenes17-copy.jsonl")
    assert len({(line["group"], *line["tags"]) for line in lines}) == 15


def test_a_file_cut_anywhere_is_completed(tiny, command):
    command("surprise.py", "--data", write_pairs(3), "--out", "whole.jsonl")
    whole = Path("whole.jsonl").read_bytes()
    first = whole.index(b"\n")
    for length in [
        0,
        5,
        first - 1,
        first,
        first + 1,
        len(whole) // 2 + 30,
        len(whole) - 1,
        len(whole),
    ]:
        Path("cut.jsonl").write_bytes(whole[:length])
        command("surprise.py", "--data", "pairs", "--out", "cut.jsonl")
        torch.testing.assert_close(curves("cut.jsonl"), curves("whole.jsonl"), atol=1e-5, rtol=0)


def test_a_file_never_mixes_weights_settings_or_videos(tiny, command, refusal):
    usual = ["surprise.py", "--data", write_pairs(1), "--out", "s.jsonl"]
    command(*usual)
    before = Path("s.jsonl").read_bytes()
    assert "stride: 2 there, 4 here" in refusal(*usual, "--stride", 4)
    assert "weights" in refusal(*usual, "--untrained", 5)
    assert "weights" in refusal(*usual, "--checkpoint", save_tiny("other.pt", seed=1))
    assert "not among these videos" in refusal(*usual, "--data", "pairs/possible/0")
    write_images("pairs/possible/0", noise(18, seed=9))
    assert "possible/0: has changed" in refusal(*usual)
    assert Path("s.jsonl").read_bytes() == before


def test_two_processes_on_an_odd_number_of_scenes_give_what_one_gives(tiny, command):
    command("surprise.py", "--data", write_pairs(5), "--out", "one.jsonl")
    output = finish(
        launch("surprise.py", "--data", "pairs", "--out", "two.jsonl", torchrun=processes(2))
    )
    torch.testing.assert_close(curves("two.jsonl"), curves("one.jsonl"), atol=1e-5, rtol=0)
    assert output.count("overall") == 1


def test_a_killed_run_goes_on(tiny, command):
    usual = ["surprise.py", "--data", write_pairs(7), "--resolution", 96, "--contexts", 4, "--out"]
    process, out = launch(*usual, "killed.jsonl"), Path("killed.jsonl")
    while process.poll() is None and not (out.exists() and out.stat().st_size):
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL and out.read_text().count("\n") < 14
    command(*usual, out)
    command(*usual, "whole.jsonl")
    torch.testing.assert_close(curves(out), curves("whole.jsonl"), atol=1e-5, rtol=0)
