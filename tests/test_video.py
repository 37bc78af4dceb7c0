"""Every kind of video that people have, through both the training loader and surprise.py."""

import os
import struct
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import torch
from conftest import posix_only, read_lines
from hypothesis import given
from hypothesis import strategies as st
from media import clock_face, noise, read_clock, write_clock, write_images, write_video
from PIL import Image, ImageOps

from common.cli import BadInput
from data import clips, testsets, video
from data.testsets import Protocol

FPS = 16 / 3
STEADY = np.arange(150) / 30
UNEVEN = np.cumsum(np.random.default_rng(0).choice([1, 2, 6, 15], 50)) / 60
UNEVEN -= UNEVEN[0]
SHAPE = clips.Shape(24, 16, 40, FPS)


def clip(path, seed=0, fraction=1):
    return clips.clip(path, SHAPE, fraction, np.random.default_rng(seed))


def paths_of(source):
    return {source.path(number) for number in range(source.count)}


def turned(degrees):
    """As a phone saves it: the pixels lie on their side, and a tag says how to turn them back."""
    return write_video(
        "phone.mov", [np.rot90(clock_face(t), -degrees // 90) for t in STEADY], turn=degrees
    )


def uneven(name, codec):
    return write_video(name, [clock_face(t) for t in UNEVEN], codec=codec, times=UNEVEN)


def late(name):
    return write_video(name, [clock_face(t) for t in STEADY], times=STEADY + 100)


def miscounted():
    path = write_clock("count.avi", codec="mpeg4")
    data = bytearray(path.read_bytes())
    for chunk, offset in [(b"avih", 24), (b"strh", 40)]:
        struct.pack_into("<I", data, data.index(chunk) + offset, 9000)
    path.write_bytes(data)
    with av.open(str(path)) as file:
        assert file.streams.video[0].frames == 9000
    return path


def uncounted():
    path = write_clock("live.webm", codec="libvpx", live="1")  # as a browser records
    with av.open(str(path)) as file:
        assert not file.streams.video[0].frames and not file.duration
    return path


def resized_midway():
    first = write_video("a.webm", [clock_face(t) for t in STEADY[:75]], codec="libvpx")
    second = write_video("b.webm", [clock_face(t, 100, 80) for t in STEADY[75:]], codec="libvpx")
    with av.open("resized.webm", "w") as out, av.open(str(first)) as a, av.open(str(second)) as b:
        stream = out.add_stream_from_template(a.streams.video[0])
        for delay, source in [(0, a), (2500, b)]:
            for packet in (packet for packet in source.demux() if packet.size):
                packet.pts, packet.dts, packet.stream = (
                    packet.pts + delay,
                    packet.dts + delay,
                    stream,
                )
                out.mux(packet)
    return Path("resized.webm")


def with_longer_sound():
    with av.open("sound.mkv", "w") as out, av.open(str(write_clock("mute.mkv"))) as mute:
        sound, pictures = (
            out.add_stream("pcm_s16le", rate=8000, layout="mono"),
            mute.streams.video[0],
        )
        stream = out.add_stream_from_template(pictures)
        for packet in (packet for packet in mute.demux() if packet.size):
            packet.stream = stream
            out.mux(packet)
        for second in range(20):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), layout="mono")
            frame.sample_rate, frame.pts = 8000, second * 8000
            out.mux(sound.encode(frame))
    return Path("sound.mkv")


def latin_tags():
    path = write_clock("tags.mkv")
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xe9t\xe9 "))
    return path


KINDS = {
    "tags that are not UTF-8": latin_tags,
    "mp4": lambda: write_clock("a.mp4"),
    "mkv": lambda: write_clock("a.mkv"),
    "webm": lambda: write_clock("a.webm", codec="libvpx-vp9"),
    "avi": lambda: write_clock("a.avi", codec="mpeg4"),
    "avi with reordered frames": lambda: write_clock("a.avi"),
    "mov": lambda: write_clock("a.mov"),
    "mts": lambda: write_clock("a.mts"),
    "mpg": lambda: write_clock("a.mpg", codec="mpeg2video"),
    "wmv": lambda: write_clock("a.wmv", codec="wmv2"),
    "flv": lambda: write_clock("a.flv"),
    "gif": lambda: write_clock("a.gif", fps=10, codec="gif", pixels="rgb8"),
    "odd name": lambda: write_clock("a.mp4").rename("Mon été: 100%d $x$.MP4"),
    "turned left": lambda: turned(90),
    "turned right": lambda: turned(-90),
    "upside down": lambda: turned(180),
    "variable rate mp4": lambda: uneven("a.mp4", "libx264"),
    "variable rate webm": lambda: uneven("a.webm", "libvpx"),
    "late mp4": lambda: late("a.mp4"),
    "late mkv": lambda: late("a.mkv"),
    "wrong frame count": miscounted,
    "no frame count": uncounted,
    "fragmented": lambda: write_clock("a.mp4", movflags="frag_keyframe+empty_moov"),
    "grey": lambda: write_clock("a.mkv", codec="ffv1", pixels="gray"),
    "10-bit": lambda: write_clock("a.mp4", pixels="yuv420p10le"),
    "alpha": lambda: write_clock("a.mov", codec="png", pixels="rgba"),
    "odd size": lambda: write_video(
        "a.webm", [clock_face(t, 61, 37) for t in STEADY], codec="libvpx"
    ),
    "resized midway": resized_midway,
    "longer sound": with_longer_sound,
}


@pytest.fixture
def uncropped(monkeypatch):
    monkeypatch.setattr(
        clips,
        "crop",
        lambda height, width, side, rng: ((side, side), slice(None), slice(None)),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_upright_frames_at_the_right_times(kind, uncropped):
    path = KINDS[kind]()
    times = UNEVEN if "variable" in kind else np.arange(50) / 10 if kind == "gif" else STEADY

    def on_show(start, count):
        return times[np.searchsorted(times, start + np.arange(count) / FPS + 0.001, "right") - 1]

    one = testsets.one_video(path)
    seen = [
        read_clock(frame)
        for _, frame in one.pictures(Protocol(None, 16, (2,), resolution=40, fps=FPS))
    ]
    assert seen == pytest.approx(on_show(0, len(seen)))
    assert len(seen) == pytest.approx(times[-1] * FPS, abs=2)

    assert len(seen) == testsets.measurements(one, Protocol(None, 16, (2,), fps=FPS))[1]
    assert video.count_frames(path) == len(list(video.read(path))) == len(times)
    for time in (0, 2.21, times[-1]):
        assert read_clock(video.still(path, time)) == pytest.approx(on_show(time, 1)[0])

    firsts = []
    for seed in range(6):
        seen = np.array([read_clock(frame) for frame in clip(path, seed)])
        starts = np.arange(seen[0] - 0.002, seen[0] + 0.26, 0.0005)
        assert any(np.allclose(seen, on_show(start, 16)) for start in starts)
        firsts.append(seen[0])
    assert min(firsts) < 0.8 and max(firsts) > 1.4  # from all over the video


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_scored(kind, tiny, command):
    path = KINDS[kind]()
    command("surprise.py", "--data", path, "--out", "out.jsonl", "--stride", 4)
    assert read_lines("out.jsonl")[0]["spans"][1] == pytest.approx([4 / FPS, 19 / FPS], abs=1e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_skipping_frames_changes_no_pixel(name, monkeypatch):
    rng = np.random.default_rng(0)
    scene = noise(1, size=(16, 64))[0].repeat(4, axis=0).repeat(4, axis=1)
    stamps = np.cumsum(rng.choice([1, 2, 2, 5], 150)) / 60
    path = write_video(name, [scene[:, i : i + 64] for i in range(150)], times=stamps - stamps[0])
    whole = list(video.from_start(path))

    monkeypatch.delattr(video, "from_start")
    for start, fps in zip(rng.uniform(0, 6, 40), rng.uniform(2, 40, 40)):
        sought = video.sample(path, lambda length, start=start: start, fps, 8)
        for fast, plain in zip(sought, video.pick(whole, start, fps, 8), strict=True):
            assert np.array_equal(fast.to_ndarray(), plain.to_ndarray())

    seen, stamp_of = [], video.stamp_of
    monkeypatch.setattr(video, "stamp_of", lambda item: seen.append(item) or stamp_of(item))
    video.sample(path, lambda length: 0, FPS, 8)
    frames = sum(isinstance(item, av.VideoFrame) for item in seen)
    assert frames < 0.8 * (len(seen) - frames)


def test_images_come_in_natural_order_without_strays():
    folder = write_images("frames 5%d", [clock_face(i / 60) for i in range(12)], "take%d-{}.PNG")
    (folder / "._take1.png").write_text("resource fork")
    (folder / "notes.txt").write_text("hello")
    one = testsets.one_video(folder)
    frames = one.pictures(Protocol(None, 16, (2,), resolution=40))
    assert [round(read_clock(frame) * 60) for _, frame in frames] == list(range(12))


def cut_short():
    path = write_video("whole.mp4", noise(150), movflags="faststart")
    return path.read_bytes()[: path.stat().st_size * 3 // 4]


@pytest.mark.parametrize("content", [lambda: b"", lambda: b"<html>404</html>" * 99, cut_short])
def test_a_broken_video_is_named(content, tiny, refusal):
    Path("bad.mp4").write_bytes(content())
    assert "bad.mp4: not a readable video" in refusal("surprise.py", "--data", "bad.mp4")
    with pytest.raises(BadInput, match="bad.mp4: not a readable video"):
        clip(Path("bad.mp4"))


def test_broken_images_with_the_same_bytes_are_each_named(tiny, attempt):
    for folder in ("a", "b"):
        (write_images(folder, noise(16)) / "frame3.png").write_bytes(b"")
    said = attempt("surprise.py", "--data", "a", "b")
    assert all(f"{folder}/frame3.png: not" in f"{said.err} {said.failure}" for folder in "ab")


def test_an_unknown_codec_is_named(tiny, refusal):
    path = write_clock("a.mp4")
    path.write_bytes(path.read_bytes().replace(b"avc", b"zzz"))
    assert "a.mp4: not a readable video (its codec is unknown)" in refusal(
        "surprise.py", "--data", path
    )
    assert "its codec is unknown" in refusal("train.py", "--data", path, "--workers", 0)


@posix_only
def test_a_pipe_is_refused_and_not_waited_on():
    os.mkfifo("pipe.mp4")
    with pytest.raises(BadInput, match="pipe.mp4"), video.opened(Path("pipe.mp4")):
        pass


def test_a_clock_that_jumps_is_refused(tiny, refusal):
    write_video("jump.mkv", noise(3), times=[0, 1, 90_000])
    assert "clock jumps" in refusal("surprise.py", "--data", "jump.mkv")


def test_frame_fractions_are_the_middle(uncropped):
    path = write_clock("long.mp4", seconds=16)
    for fraction, earliest, latest in [(0.5, 4, 12), (0.25, 6, 10), (0.01, 6.55, 9.45)]:
        drawn = [clip(path, seed, fraction) for seed in range(12)]
        assert earliest <= min(read_clock(clip[0]) for clip in drawn) < earliest + 1
        assert latest - 1 < max(read_clock(clip[-1]) for clip in drawn) <= latest


def test_video_fractions_nest_and_no_file_is_opened():
    Path("0.mp4").touch()
    Path("list.txt").write_text("".join(f"{i}.mp4\n" for i in range(200)))
    small, large = (paths_of(clips.Videos(SHAPE, [Path("list.txt")], f, 1)) for f in (0.1, 0.5))
    assert (len(small), len(large)) == (20, 100) and small < large


def test_lists_and_folders_mix():
    for name in [
        "set/a/x.MKV",
        "set/b/c/y.gif",
        "set/._z.mp4",
        "set/__MACOSX/x.mp4",
        "set/notes.txt",
        "lists/été 1.mp4",
        "lists/c 2.avi",
    ]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("set/loop").symlink_to(Path("set").absolute())
    lines = '\ufeffété 1.mp4 3\r\n\r\n"/far/b.mp4" \r\nc 2.avi 17 \r\n'
    Path("lists/list.txt").write_bytes(lines.encode())
    source = clips.Videos(SHAPE, [Path("set"), Path("lists/list.txt")], 1, 1)
    expected = ["set/a/x.MKV", "set/b/c/y.gif", "lists/été 1.mp4", "/far/b.mp4", "lists/c 2.avi"]
    assert paths_of(source) == {Path(name).absolute() for name in expected}


def started(paths, workers=0):
    source = clips.Videos(clips.Shape(24, 16, 20, FPS), paths, 1, 1)
    loader = clips.Loader(source, 0, [clips.Part(0, slice(0, 12))], torch.device("cpu"), workers)
    with mock.patch.object(clips, "SMALL", 40):
        loader.start(range(1))
    return loader


def decoded_each_time(paths):
    return clips.Videos(clips.Shape(24, 16, 20, FPS), paths, 1, 1).clips(
        (0, 0, 0), slice(0, 12), {}
    )


@pytest.mark.parametrize("kind", ["mp4", "turned left", "variable rate webm", "resized midway"])
def test_footage_in_memory_gives_the_same_moments_without_decoding(kind, uncropped, monkeypatch):
    paths = [KINDS[kind](), write_clock("short.mp4", seconds=1)]
    expected = decoded_each_time(paths)
    loader = started(paths, workers=2)
    monkeypatch.delattr(video, "opened")
    for held, plain in zip(next(loader), expected, strict=True):
        assert list(map(read_clock, held)) == list(map(read_clock, plain))


def test_footage_in_memory_gives_the_same_crops():
    y, x = np.mgrid[:120, :200]
    path = write_video("ramps.mp4", [np.dstack([2 * y, x, x * 0]).astype(np.uint8)] * 9)
    loader = started([path])
    assert (
        loader.source.held and (next(loader).float() - decoded_each_time([path])).abs().mean() < 3
    )


def test_only_small_collections_are_held_and_a_broken_file_is_still_reported(monkeypatch):
    paths = [write_clock("a.mp4", seconds=1), Path("broken.mp4")]
    paths[1].write_text("no video")
    monkeypatch.setattr(clips, "HELD_PIXELS", 30 * 40 * 40)
    loader = started(paths)
    next(loader)
    assert [path.name for path in loader.source.held] == ["a.mp4"]
    assert [Path(name).name for name in loader.skipped] == ["broken.mp4"]
    assert not started([*paths, write_video("more.mp4", noise(2, size=(48, 48)))]).source.held
    assert not started([*paths, write_images("frames", noise(3))]).source.held


@given(st.integers(200, 700), st.floats(0.5, 2), st.integers(0, 999))
def test_crops_have_the_papers_scale_and_shape(height, shape, seed):
    width = round(height * shape)
    size, rows, columns = clips.crop(height, width, 224, np.random.default_rng(seed))
    assert np.zeros(size)[rows, columns].shape == (224, 224)
    h, w = height * 224 / size[0], width * 224 / size[1]
    assert 0.29 < h * w / (height * width) <= 1 and 0.74 < w / h < 1.36


def test_half_of_the_clips_are_mirrored():
    ramp = np.broadcast_to(np.linspace(0, 255, 64).astype(np.uint8)[None, :, None], (64, 64, 3))
    path = write_video("ramp.mp4", [ramp] * 30, fps=8)
    drawn = clips.Videos(SHAPE, [path], 1, 1).clips([0], slice(0, 40), {}).float()
    mirrored = (drawn[:, :, :, 0] > drawn[:, :, :, -1]).flatten(1).float().mean(1)
    assert set(mirrored.tolist()) == {0, 1} and 10 < mirrored.sum() < 30


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_a_png_is_what_pillow_reads_whatever_its_name(mode):
    picture = Image.fromarray(noise(1, size=(9, 14))[0]).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6  # turned on its side
    for name in ("a.png", "b.PNG"):
        picture.save(name, "PNG", exif=exif)
        expected = ImageOps.exif_transpose(Image.open(name)).convert("RGB")
        assert np.array_equal(video.image(Path(name)), expected)


def test_a_png_that_is_cut_short_is_named_and_a_misnamed_jpeg_is_read():
    picture = Image.fromarray(noise(1, size=(64, 64))[0])
    picture.save("jpeg.png", "JPEG")
    assert video.image(Path("jpeg.png")).shape == (64, 64, 3)
    picture.save("whole.png")
    for length in (6, 40, 5000):
        Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:length])
        with pytest.raises(BadInput, match="cut.png"):
            video.image(Path("cut.png"))


def test_images_with_the_same_bytes_are_decoded_once_and_a_changed_one_again(monkeypatch):
    frames, protocol = noise(5, seed=77, size=(8, 8)), Protocol(1, 4, (2,), resolution=8)
    monkeypatch.setattr(video, "image", mock.Mock(wraps=video.image))

    def read(name, frames):
        return [
            picture
            for _, picture in testsets.one_video(write_images(name, frames)).frames(protocol)
        ]

    assert np.array_equal(read("a", frames[:4]), frames[:4])
    assert np.array_equal(read("b", frames[:4]), frames[:4]) and video.image.call_count == 4
    assert np.array_equal(read("a", frames[1:]), frames[1:]) and video.image.call_count == 5
