import json
import os
import re
import shutil
import signal
import time
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    TINY,
    finish,
    launch,
    posix_only,
    processes,
    read_lines,
    save_tiny,
    write_lines,
)
from hypothesis import given
from hypothesis import strategies as st
from media import noise, write_images, write_video
from scipy import ndimage

import masks
import model
import surprise
from common.cli import BadInput
from data import testsets
from data.testsets import Protocol

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def few_figures(request, monkeypatch):
    """Drawing would take most of these tests' time."""
    looked_at = any(word in request.node.name for word in ("figure", "pixel_error", "by_group"))
    if not looked_at:
        monkeypatch.setattr(surprise, "draw", lambda *args: None)


def write_pairs(count, folder="pairs", length=18):
    """Possible videos stand still. Impossible ones flicker."""
    for i in range(count):
        flicker = noise(length, seed=i)
        write_images(f"{folder}/possible/{i}", [flicker[0]] * length)
        write_images(f"{folder}/impossible/{i}", flicker)
    return folder


def slow_surprise(net, frames, contexts, window=16, stride=2):
    """The definition: the training loss of one window and one mask at a time."""
    frames = torch.as_tensor(np.stack(frames))
    last = len(frames) - window
    starts = sorted({*range(0, last + 1, stride), last})
    grid = net.config.grid(window, frames.shape[1])
    with torch.no_grad():
        return torch.tensor(
            [
                [net(frames[None, s : s + window], [masks.future(grid, c)])[0] for s in starts]
                for c in contexts
            ]
        )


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
    assert next(tiny.parent.glob("v-*.figures/v-*.png")).read_bytes().startswith(b"\x89PNG")


def test_own_pairs_are_reported_by_group(tiny, command):
    write_pairs(2, "pairs/right")
    write_pairs(1, "pairs/wrong")
    for old, new in [("possible", "x"), ("impossible", "possible"), ("x", "impossible")]:
        Path("pairs/wrong", old).rename(Path("pairs/wrong", new))
    Path("pairs/right/possible/.DS_Store").touch()
    Path("pairs/right/possible/notes.txt").touch()
    printed = command("surprise.py", "--data", "pairs", "--copy", "--out", "s.jsonl")
    assert re.search(r"right .* 100\.0\n", printed) and re.search(r"wrong .* 0\.0\n", printed)
    assert re.search(r"overall .* 50\.0\n", printed)
    assert re.search(r"right/1 +0\.0000 +0\.3\d+ +right\n", printed)
    assert re.search(r"wrong/0 +0\.3\d+ +0\.0000 +wrong\n", printed)
    assert next(Path("s.figures").glob("wrong_0-*.png")).read_bytes().startswith(b"\x89PNG")


def test_no_video_in_a_folder_is_passed_over(tiny):
    write_pairs(1, "all/deep/er")
    write_video("all/misc/loose.mp4", noise(2))
    write_images("all", noise(16))
    names = [one.label["video"] for one in testsets.own_videos([Path("all")])]
    assert names == ["deep/er/possible/0", "deep/er/impossible/0", "all", "all/misc/loose.mp4"]


@pytest.mark.slow
def test_own_pairs_resume_after_a_broken_one_is_replaced(tiny, command):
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


def test_the_default_is_the_only_model_that_is_no_toy(command, refusal):
    usual = ["surprise.py", "--data", write_images("v", noise(16))]
    save_tiny("runs/toy/checkpoint.pt", name="toy")
    assert "name a toy with --checkpoint" in refusal(*usual)
    save_tiny("runs/new/checkpoint.pt", name="L")
    assert "runs/new/checkpoint.pt" in command(*usual)
    save_tiny("runs/old/checkpoint.pt", name="L")
    assert "several models (runs/new, runs/old); name one" in refusal(*usual)


def test_without_a_checkpoint_it_says_how_to_get_one(refusal):
    for data in ("toy", "intphys"):
        line = refusal("surprise.py", "--data", data)
        assert "train.py" in line and "extras.convert" in line
    assert not Path("downloads").exists()


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--contexts", 3], "--contexts must be even"),
        (["--contexts", 2, 16], "leaves nothing"),
        (["--window", 15], "--window and --contexts must be even"),
        (["--resolution", 20], "multiple of 8"),
        (["--skip", 0], "--skip"),
        (["--skip", 2], "v: gives 9 frames, fewer than one window of 16"),
        (["--data", "nothing.mp4"], "nothing.mp4: no such"),
        (["--data", "notes.txt"], "notes.txt: not a list of videos"),
        (["--data", "runs"], "runs: no videos there"),
        (["--data", "pairs"], "pairs/possible/1: has no partner"),
        (["--out", "notes.txt"], "notes.txt: exists, and is not a scores file"),
    ],
)
def test_bad_input_gets_one_line(tiny, refusal, flags, cause):
    write_pairs(1)
    write_images("pairs/possible/1", noise(18))
    Path("notes.txt").write_text("words " * 500)
    assert cause in refusal("surprise.py", "--data", write_images("v", noise(18)), *flags)
    assert Path("notes.txt").read_text() == "words " * 500


def test_each_window_is_encoded_once_and_then_let_go(tiny, monkeypatch):
    net, targets = model.load(tiny), []
    net.target_encoder.register_forward_hook(lambda _, inputs, output: targets.append(len(output)))
    video = testsets.one_video(write_video("long.mp4", noise(200)))
    made, resize, most_alive = [], testsets.resize, 0

    def tracked(*args):
        made.append(weakref.ref(frame := np.ascontiguousarray(resize(*args))))
        return frame

    def note(text):
        nonlocal most_alive
        most_alive = max(most_alive, sum(frame() is not None for frame in made))

    monkeypatch.setattr(testsets, "resize", tracked)
    monkeypatch.setattr(surprise, "batch_size", lambda *_: 4)
    protocol = Protocol(1, 16, (2, 4, 8), resolution=16)
    [line] = surprise.score_videos(net, [video], protocol, CPU, note)
    assert sum(targets) == len(line["starts"]) == 93
    assert len(made) == 200 and 16 < most_alive <= 16 + 2 * 3 * 4  # three batches of four windows


def test_shared_frames_are_computed_once_and_change_no_score(tiny, monkeypatch):
    a, b = noise(40), noise(40, seed=1)
    five = [a, np.r_[a[:20], b[20:]], b, np.r_[b[:20], a[20:]], a[6:]]  # the last begins late
    videos = [testsets.one_video(write_images(f"v{i}", frames)) for i, frames in enumerate(five)]
    net, counts = model.load(tiny), {"target_encoder": 0, "predictor": 0}
    plain = [slow_surprise(net, frames, [4, 10]) for frames in five]
    for part in counts:
        getattr(net, part).register_forward_hook(
            lambda _, inputs, output, part=part: counts.update({part: counts[part] + len(output)})
        )
    for video in videos[:4]:
        video.label["scene"] = "quadruplet"
    protocol = Protocol(1, 16, (4, 10), resolution=16)
    monkeypatch.setattr(surprise, "batch_size", lambda *_: 1)
    lines = surprise.score_videos(net, videos, protocol, CPU)
    torch.testing.assert_close([torch.tensor(line["surprise"]) for line in lines], plain)
    # A and B have 13 windows each. The 7 that span the splice are new in AB and BA. Of those, 1 has
    # the splice within its first 4 frames, and 4 within their first 10.
    assert counts == {"target_encoder": 2 * (13 + 7), "predictor": 2 * (2 * 13 + 1 + 4)}


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40), st.booleans())
def test_resizing_is_bilinear_between_pixel_centres(height, width, side, square):
    picture = seen = noise(1, size=(height, width))[0]
    if square:
        top, left = (height - (least := min(height, width))) // 2, (width - least) // 2
        seen = picture[top : top + least, left : left + least]
    factors = side / seen.shape[0], side / seen.shape[1], 1
    expected = ndimage.zoom(seen.astype(float), factors, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(testsets.resize(picture, side, square), expected, atol=1e-2)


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


@pytest.mark.slow
def test_two_processes_on_an_odd_number_of_scenes_give_what_one_gives(tiny, command):
    command("surprise.py", "--data", write_pairs(5), "--out", "one.jsonl")
    output = finish(
        launch("surprise.py", "--data", "pairs", "--out", "two.jsonl", torchrun=processes(2))
    )
    torch.testing.assert_close(curves("two.jsonl"), curves("one.jsonl"), atol=1e-5, rtol=0)
    assert output.count("overall") == 1


@pytest.mark.slow
def test_a_killed_run_resumes(tiny, command):
    usual = ["surprise.py", "--data", write_pairs(7), "--resolution", 96, "--contexts", 4, "--out"]
    process, out = launch(*usual, "killed.jsonl"), Path("killed.jsonl")
    while process.poll() is None and not (out.exists() and out.stat().st_size):
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL and out.read_text().count("\n") < 14
    command(*usual, out)
    command(*usual, "whole.jsonl")
    torch.testing.assert_close(curves(out), curves("whole.jsonl"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("flags", [{}, {"stride": 5, "skip": 2, "window": 8, "resolution": 24}])
def test_the_command_gives_the_plain_functions_curves(tiny, command, flags):
    path = write_video("v.mp4", noise(45, size=(20, 30)), fps=10)
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    command("surprise.py", "--data", path, *words, "--out", "s.jsonl")
    net = model.load("runs/tiny")
    protocol = surprise.choose_protocol("own", net.config, **flags)
    frames = [frame for _, frame in testsets.one_video(path).frames(protocol)]
    plain = slow_surprise(net, frames, protocol.contexts, protocol.window, protocol.stride)
    torch.testing.assert_close(curves("s.jsonl")["v.mp4"], plain)
    torch.testing.assert_close(surprise.video_surprise(net, "v.mp4", **flags), plain)


def test_an_event_at_the_very_end_of_an_own_video_is_scored(command):
    frames = np.zeros((31, 16, 16, 3), np.uint8)
    frames[-1] = 255
    flags = ["--copy", "--stride", 8, "--contexts", 6, "--out", "s.jsonl"]
    command("surprise.py", "--data", write_images("v", frames), *flags)
    [line] = read_lines("s.jsonl")
    assert line["starts"] == [0, 8, 15] and line["surprise"] == [pytest.approx([0, 0, 1 / 10])]


@pytest.mark.parametrize(
    "frames, cause",
    [
        (noise(16) / 255, "uint8, from 0 to 255"),
        (noise(16) / 250, "uint8, from 0 to 255"),
        (torch.tensor(noise(16)).permute(0, 3, 1, 2), r"shape \(T, H, W, 3\), not \(16, 3,"),
        (noise(16)[0], r"shape \(T, H, W, 3\)"),
        (noise(15), "fewer than one window"),
    ],
)
def test_frames_in_another_form_are_refused_with_the_cause(tiny, frames, cause):
    with pytest.raises(BadInput, match=cause):
        surprise.video_surprise(model.load(tiny), frames)


def test_any_function_is_evaluated_and_only_the_same_one_resumes_its_scores():
    def brightness(clips, context):
        return clips[:, context:].mean(dim=(1, 2, 3, 4))

    options = dict(data=write_pairs(2), resolution=16, contexts=[4], out="mine.jsonl")
    lines = surprise.evaluate(brightness, **options)
    assert lines == read_lines("mine.jsonl") and lines[1]["model"] == "brightness"
    assert lines[1]["surprise"] == [pytest.approx([noise(18)[4:16].mean(), noise(18)[6:].mean()])]
    assert surprise.evaluate(brightness, **options) == lines
    with pytest.raises(BadInput, match="scored by other code"):
        surprise.evaluate(lambda *given: 1.01 * brightness(*given), **options)
    with pytest.raises(BadInput, match="one number for each"):
        surprise.evaluate(lambda clips, context: clips.mean(), **options)


def test_surprise_and_stats_agree_on_avg_max_and_accuracy(tiny, command):
    write_pairs(3, "pairs/a"), write_pairs(2, "pairs/b")
    write_images("pairs/b/impossible/0", [noise(18)[0]] * 18)  # a tie
    command("surprise.py", "--data", "pairs", "--out", "s.jsonl")
    command("stats.py", "s.jsonl", "--out", "stats")
    rows = json.loads(Path("stats/stats.json").read_text())["files"]["s.jsonl"]["rows"]
    summaries = np.array([surprise.avg_and_max(line["surprise"]) for line in read_lines("s.jsonl")])
    for group, videos in [("group a", summaries[:6]), ("group b", summaries[6:])]:
        for how, values in zip(["avg", "max"], videos.T):
            ours = surprise.pair_accuracy(values[0::2], values[1::2])
            assert rows[group][how]["accuracy"]["value"] == pytest.approx(ours)
            assert rows[group][how]["single_videos"]["means"][0] == pytest.approx(
                values[1::2].mean()
            )


def test_images_against_a_file_are_sampled_alike_or_refused(command, refusal):
    frames = noise(100)
    write_images("pairs/possible/a", frames)
    write_video("pairs/impossible/a.mkv", frames, codec="ffv1", pixels="bgr0")
    usual = ["surprise.py", "--data", "pairs", "--copy", "--resolution", 16]
    assert "a file is sampled by its clock, and images have none" in refusal(*usual)
    assert "a tie" in command(*usual, "--skip", 5)


def test_partners_get_one_length_and_one_rate_or_are_refused(command, refusal):
    usual = ["surprise.py", "--data", "pairs", "--copy", "--resolution", 16]
    lossless = dict(codec="ffv1", pixels="bgr0")
    write_video("pairs/possible/a.mkv", noise(60), fps=10, **lossless)
    write_video("pairs/impossible/a.mkv", noise(120), fps=10, **lossless)
    assert "give 32 and 64 frames" in refusal(*usual)
    write_video("pairs/impossible/a.mkv", noise(60), fps=20, **lossless)
    assert "have 10.0 and 20.0 frames a second" in refusal(*usual, "--skip", 1)
    write_video("pairs/impossible/a.mkv", noise(64), fps=10, **lossless)
    printed = command(*usual)
    assert "a tie" in printed and "impossible/a.mkv lost 3 frames" in printed


def test_one_bad_video_is_named_and_the_rest_are_scored(tiny, attempt):
    for i in range(40):
        write_video(f"all/{i}.mp4", noise(16, seed=i), fps=5)
    write_video("all/1.mp4", noise(3))
    Path("all/20.mp4").write_text("junk")
    failure, printed, _ = attempt("surprise.py", "--data", "all", "--out", "s.jsonl")
    assert "all/1.mp4: gives 1 frames" in failure and "all/20.mp4: not a readable" in failure
    assert len(read_lines("s.jsonl")) == 38 and "all/39.mp4" in printed


def test_a_figure_is_never_drawn_over_the_scores(tiny, command):
    command("surprise.py", "--data", write_images("v", noise(16)), "--out", "curve.png")
    assert len(read_lines("curve.png")) == 1 and list(Path("curve.png.figures").glob("v-*.png"))


def test_running_out_of_memory_is_one_line(tiny, refusal, monkeypatch):
    monkeypatch.setattr(model, "tokenise", lambda *_: torch.empty(2**55))
    line = refusal("surprise.py", "--data", write_images("v", noise(16)))
    assert "out of memory; lower --resolution" in line


@posix_only
def test_the_default_checkpoint_is_described_and_may_lie_behind_a_link(attempt, monkeypatch):
    monkeypatch.setitem(model.SIZES, "B", TINY)
    score = ["surprise.py", "--data", write_images("v", noise(16))]
    attempt("train.py", "--size", "B", "--steps", 1, "--batch", 2)
    assert "runs/B/checkpoint.pt: step 1 of 1, trained on the toy world\n" in attempt(*score).out

    shutil.rmtree("runs/B")
    save_tiny("disk/released/checkpoint.pt")
    Path("runs/link").symlink_to(Path("disk").absolute())
    assert "runs/link/released/checkpoint.pt: released weights" in attempt(*score).out
    Path("runs/cut").mkdir()
    Path("runs/cut/checkpoint.pt").write_text("cut short")
    failure, printed, _ = attempt(*score)
    assert not failure and "Passing over runs/cut/checkpoint.pt: cut short" in printed
    assert "at 16 px and 5.33 frames a second" in printed


def test_a_collapse_is_told_from_the_checkpoint_or_an_older_runs_log(command, monkeypatch):
    score = ["surprise.py", "--data", write_images("v", noise(16)), "--checkpoint"]
    with monkeypatch.context() as patch:
        patch.setattr("train.sample_of", lambda targets: torch.ones(2, 12, 8))
        command("train.py", "--steps", 1, "--batch", 2)
    Path("runs/toy/log.jsonl").unlink()
    assert "HAD COLLAPSED" in command(*score, "runs/toy")
    log = shutil.copytree(ROOT / "tests/frozen/finished", Path("old")) / "log.jsonl"
    assert "COLLAPSED" not in command(*score, "old")
    log.write_text(log.read_text().replace("false", "true"))
    assert "HAD COLLAPSED" in command(*score, "old")


def test_kept_weights_are_scored_together_and_each_file_has_its_step(command):
    command("train.py", "--steps", 4, "--batch", 2, "--keep-every", 2)
    command(
        "surprise.py", "--scenes", 1, "--checkpoint", *sorted(Path("runs/toy").glob("step*.pt"))
    )
    command("surprise.py", "--scenes", 1, "--out", "final.jsonl")
    half, whole = (read_lines(f"runs/toy/toy-scenes1{end}.jsonl")[0] for end in ("-step2", ""))
    assert (half["step"], whole["step"], half["model"]) == (2, 4, "runs/toy")
    assert whole == read_lines("final.jsonl")[0]


def test_a_second_run_says_that_it_scores_nothing_again(tiny, command):
    usual = ["surprise.py", "--data", write_images("v", noise(16)), "--out", "s.jsonl"]
    assert "already" not in command(*usual)
    assert "s.jsonl has 1 of them already" in command(*usual)


def test_a_surprise_that_is_not_finite_is_never_written():
    with pytest.raises(BadInput, match="v: its surprise is not a finite number"):
        broken = lambda clips, context: torch.full([len(clips)], torch.inf)  # noqa: E731
        surprise.evaluate(broken, write_images("v", noise(16)), quiet=True)
    assert not Path("scores.jsonl").read_text()


def test_a_stopped_run_on_own_pairs_is_reported_as_a_part(command):
    write_pairs(2, "pairs/a"), write_pairs(2, "pairs/b")
    command("surprise.py", "--data", "pairs", "--copy", "--resolution", 16, "--out", "s.jsonl")
    write_lines("s.jsonl", read_lines("s.jsonl")[:4])
    assert "2 of its 4 pairs" in command("stats.py", "s.jsonl")


def test_a_video_that_is_replaced_while_it_is_scored_gets_no_credit_for_the_old_scores():
    def replacing(clips, context):
        write_images("v", noise(16, seed=1))
        return surprise.copy_surprise(clips, context)

    surprise.evaluate(replacing, write_images("v", noise(16)), quiet=True)
    with pytest.raises(BadInput, match="v: has changed since it was scored"):
        surprise.evaluate(replacing, "v", quiet=True)


@pytest.mark.parametrize("write, ending", [(write_images, ""), (write_video, ".mp4")])
def test_partners_of_two_sizes_are_refused(refusal, write, ending):
    write(f"pairs/possible/a{ending}", noise(100, size=(32, 48)))
    write(f"pairs/impossible/a{ending}", noise(100, size=(64, 96)))
    assert "pictures of 48 x 32 and 96 x 64" in refusal("surprise.py", "--data", "pairs", "--copy")


@pytest.mark.parametrize("frames, flags", [(48, []), (16, []), (48, ["--skip", 5])])
def test_a_clip_that_is_too_short_gets_advice_that_works_as_printed(
    tiny, command, refusal, frames, flags
):
    usual = ["surprise.py", "--data", write_video("v.mp4", noise(frames), fps=24), *flags]
    *_, flag, value = refusal(*usual).split()
    assert flag == ("--window" if flags else "--fps") and "v.mp4" in command(*usual, flag, value)


def test_our_figures_overwrite_nothing_and_are_never_read_as_frames(tiny, command):
    write_images("all/v", noise(16))
    for name in ("all/s.png", "all/v.png"):
        Path(name).write_text("mine")
    for _ in range(2):
        command("surprise.py", "--data", "all/v", "--out", "all/v/s.jsonl")
        command("surprise.py", "--data", "all", "--out", "all/s.jsonl")
    assert len(read_lines("all/s.jsonl")) == 1 and len(list(Path("all").rglob("v-*.png"))) <= 2
    assert Path("all/s.png").read_text() == Path("all/v.png").read_text() == "mine"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_our_own_weights_in_half_precision_are_scored(tiny, command, dtype):
    net = model.load(tiny)
    model.save(net.to(dtype), "half.pt")
    flags = ["--checkpoint", "half.pt", "--contexts", 4, "--out", "s.jsonl"]
    command("surprise.py", "--data", write_images("v", noise(16)), *flags)
    torch.testing.assert_close(curves("s.jsonl")["v"], slow_surprise(net.float(), noise(16), [4]))


def test_a_lone_videos_line_has_avg_and_max_and_its_number_is_explained(tiny, command):
    printed = command("surprise.py", "--data", write_images("v", noise(20)), "--out", "s.jsonl")
    [line] = read_lines("s.jsonl")
    curve = np.min(line["surprise"], axis=0)
    assert (line["avg"], line["max"]) == (curve.mean(), curve.max())
    assert "cannot rank different videos" in printed and "--splice" in printed


# ---- Maps, splices and the baseline without a predictor ------------------------------------------


def test_a_maps_mean_is_eq_s2_and_its_difference_lies_on_the_change():
    torch.manual_seed(0)
    net = model.VJEPA(replace(TINY, resolution=24, target="raw-pixels"))
    frames = np.zeros((16, 24, 24, 3), np.uint8)
    changed = frames.copy()
    changed[12:14, 16:, 8:16] = 255
    plain, other = (surprise.surprise_map(net, one, 6) for one in (frames, changed))
    assert plain.shape == (5, 3, 3) and (other - plain).nonzero().tolist() == [[3, 2, 1]]
    assert other.mean().item() == pytest.approx(slow_surprise(net, changed, [6]).item())


def test_copying_latents_repeats_the_contexts_last_representation(tiny, command):
    flags = ["--copy-latents", "--contexts", 6, "--out", "s.jsonl"]
    command("surprise.py", "--data", write_images("v", noise(16)), *flags)
    net, clip = model.load(tiny), torch.tensor(noise(16))[None]
    past = net.encoder(*model.tokenise(clip[:, :6], net.config))
    last = torch.nn.functional.layer_norm(past[0, -4:], [24])
    future = net.targets(*model.tokenise(clip, net.config)).view(8, 4, 24)[3:]
    [line] = read_lines("s.jsonl")
    assert line["surprise"] == [[pytest.approx((future - last).abs().mean().item())]]
    assert line["model"] == "copy-latents"


def numbered(count):
    """Frames that differ visibly, each with its number in its corner."""
    frames = noise(count, size=(64, 64))
    frames[:, 0, 0] = np.arange(count)[:, None]
    return frames


def test_splices_join_two_moments_that_do_not_overlap_and_scenes_share_no_frames():
    test = testsets.TestSet(write_images("v", numbered(110)), splice=True, scenes=9)
    protocol = Protocol(1, 16, (8,), resolution=64)
    videos = test.videos(protocol)
    assert [one.label for one in videos] == [one.label for one in test.videos(protocol)]
    shown, scenes = {}, {}
    for one in videos:
        shown[one.label["video"]] = [int(frame[0, 0, 0]) for _, frame in one.frames(protocol)]
        scenes.setdefault(one.label["scene"], set()).update(shown[one.label["video"]])
    assert len(shown) == 36
    for name in {one.scene for one in videos}:
        a, ab, b, ba = (shown[f"{name}/{letters}"] for letters in ("A", "AB", "B", "BA"))
        assert a == list(range(a[0], a[0] + 16)) and b == list(range(b[0], b[0] + 16))
        assert a[-1] < b[0] and ab == a[:10] + b[10:] and ba == b[:10] + a[10:]
    first, second = scenes.values()
    assert not first & second


def test_copying_sees_through_splices_of_slow_footage_and_still_footage_is_refused(
    command, refusal
):
    fading = [np.full((16, 16, 3), 4 * abs(t % 96 - 48), np.uint8) for t in range(96)]
    usual = ["surprise.py", "--copy", "--resolution", 16, "--splice", "--scenes", 1, "--data"]
    printed = command(*usual, write_images("fading", fading), "--out", "s.jsonl")
    assert re.search(r"overall .* 100\.0\n", printed) and len(read_lines("s.jsonl")) == 4
    assert "differ visibly" in refusal(*usual, write_images("still", [fading[0]] * 96))
    assert "with no --splice" in refusal(*usual, "toy")


def test_splices_at_a_high_rate_have_names_of_their_own():
    test = testsets.TestSet(write_video("v.mp4", noise(48), fps=30), splice=True)
    videos = test.videos(Protocol(1, 16, (8,), resolution=16))
    assert len({one.label["video"] for one in videos}) == len(videos) == 400


@pytest.mark.slow
def test_a_name_that_the_terminal_cannot_spell_is_still_printed(tiny):
    video = write_images("球", noise(16))
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "\\u7403" in finish(launch("surprise.py", "--data", video, env=environment))
