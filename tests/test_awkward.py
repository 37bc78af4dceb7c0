"""Videos, folders and lists that a plain reader gets wrong. awkward/README.md describes them."""

import multiprocessing
import os
import shutil
from itertools import product
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
from conftest import WINDOWS, read_lines
from media import clock_face, noise, read_clock, write_clock, write_images, write_video
from numpy.random import default_rng
from PIL import Image, ImageOps

from common.cli import BadInput
from data import clips, find, testsets, video
from data.testsets import Protocol

AWKWARD = Path(__file__).parent / "awkward"
FPS = 16 / 3


def number(picture):
    middles = ((np.arange(8) + 0.5) * len(picture) / 8).astype(int)
    bits = np.asarray(picture, float)[middles].mean(axis=(1, 2)) > 127
    return int(bits @ (1 << np.arange(8)))


def clip(path, seed=0, fraction=1):
    return clips.clip(Path(path), clips.Shape(1, 16, 40, FPS), fraction, default_rng(seed))


@pytest.fixture(autouse=True)
def uncropped(monkeypatch):
    monkeypatch.setattr(clips, "crop", lambda *_: ((40, 40), slice(None), slice(None)))


# --------------------------------------------------------------------------------------------------
# Time

NUMBERED = {  # the first frame's number, how many there are, and how many a second
    "good.mp4": (0, 120, 30),
    "from_avi.mp4": (0, 120, 30),
    "late_key.mp4": (60, 120, 30),
    "negative.mkv": (0, 120, 30),
    "open_gop_10fps.mp4": (0, 80, 10),
    "xvid.avi": (0, 178, 30),
    "short_12fps.webm": (0, 33, 12),
    "mixed/b.ts": (0, 120, 30),
    "mixed/c.flv": (0, 120, 30),
}


@pytest.mark.parametrize("name", NUMBERED)
def test_every_reader_gives_the_frames_that_are_on_show(name):
    path = AWKWARD / name
    first, count, rate = NUMBERED[name]
    assert [number(picture) - first for _, picture in video.read(path)] == list(range(count))
    assert video.count_frames(path) == count
    assert video.length(path) == pytest.approx(count / rate, abs=0.002)

    seen = [number(picture) - first for _, picture in video.read(path, FPS)]
    assert seen == [int(i / FPS * rate + 0.01) for i in range(len(seen))]
    _, kept, _ = testsets.measurements(testsets.one_video(path), Protocol(None, 16, (2,), fps=FPS))
    assert len(seen) == kept

    for i in [*range(0, count, 7), count - 1]:
        assert number(video.still(path, i / rate)) - first == i


@pytest.mark.parametrize("name", [*NUMBERED, "old_444.mp4"])
def test_a_clip_equals_those_frames_decoded_from_the_start(name):
    path = AWKWARD / name
    whole = list(video.from_start(path))
    for start in np.linspace(0, whole[-1].until, 30):
        sampled = video.sample(path, lambda length, start=start: start, FPS, 16)
        for fast, plain in zip(sampled, video.pick(whole, start, FPS, 16), strict=True):
            assert np.array_equal(fast.to_ndarray(), plain.to_ndarray())


@pytest.mark.parametrize("name", ["good.mp4", "old_444.mp4", "late_key.mp4", "mixed/b.ts"])
def test_files_with_good_timestamps_are_not_decoded_from_the_start(name, monkeypatch):
    monkeypatch.delattr(video, "from_start")
    assert clip(AWKWARD / name).shape == (16, 40, 40, 3)


def test_a_clock_that_starts_again_is_not_believed():
    Path("joined.ts").write_bytes((AWKWARD / "mixed/b.ts").read_bytes() * 2)
    # The join breaks MPEG-TS's count of packets, so write the same timestamps afresh.
    with av.open("joined.ts") as source, av.open("joined.mkv", "w") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for i, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.dts = i
            packet.stream = stream
            out.mux(packet)
    path = Path("joined.mkv")
    times, pictures = zip(*video.read(path))
    assert [number(picture) for picture in pictures] == list(range(120)) * 2
    assert times == pytest.approx(np.arange(240) / 30, abs=0.002)
    assert (video.count_frames(path), video.length(path)) == pytest.approx((240, 8), abs=0.002)


def test_a_short_video_is_padded_with_its_last_frame():
    expected = [0, 2, 4, 6, 9, 11, 13, 15, 18, 20, 22, 24, 27, 29, 31, 32]
    assert [number(frame) for frame in clip(AWKWARD / "short_12fps.webm")] == expected
    times = [read_clock(frame) for frame in clip(write_clock("second.mp4", seconds=1))]
    assert times == pytest.approx(np.array([0, 5, 11, 16, 22, 28] + [29] * 10) / 30)


# --------------------------------------------------------------------------------------------------
# Damage


@pytest.mark.parametrize(
    "name, cause",
    [("damaged.mp4", "damaged at about 2.0 s"), ("half_copied.mkv", "cut short, at 7.0 s of 12.0")],
)
def test_damage_is_named_and_never_used(name, cause, tiny, refusal):
    line = refusal("surprise.py", "--data", AWKWARD / name)
    assert name in line and cause in line
    for seed in range(10):
        with pytest.raises(BadInput, match=f"{name}.*{cause}"):
            clip(AWKWARD / name, seed)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.avi"])
def test_a_half_copied_file_is_refused_by_every_reader(name):
    codec = "mpeg4" if name == "a.avi" else "libx264"
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = write_video(name, noise(300, size=(32, 32)), codec=codec, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    for reader in (clip, video.length, video.count_frames, lambda path: next(video.read(path))):
        with pytest.raises(BadInput, match=f"{name}.*cut short"):
            reader(path)


# --------------------------------------------------------------------------------------------------
# Orientation and colour


def test_a_mirror_leaves_gravity_alone():
    _, scored = next(video.read(AWKWARD / "mirrored.mp4"))
    trained = clip(AWKWARD / "mirrored.mp4")[0].numpy()
    for picture in (scored, trained, video.image(AWKWARD / "mirrored.jpg")):
        assert picture[0].mean() > 200 and picture[-1].mean() < 50


@pytest.mark.parametrize("tag", range(1, 9))
def test_each_exif_orientation_is_as_pillow_shows_it(tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    blocks = noise(1, size=(2, 3))[0].repeat(16, axis=0).repeat(16, axis=1)
    Image.fromarray(blocks).save("a.jpg", exif=exif, quality=100, subsampling=0)
    expected = np.asarray(ImageOps.exif_transpose(Image.open("a.jpg")))
    np.testing.assert_allclose(video.image(Path("a.jpg")), expected, atol=3)


@pytest.mark.slow
def test_hdr_comes_in_sdr_colours_and_is_set_up_once():
    _, picture = next(video.read(AWKWARD / "hlg.mp4"))
    _, sdr = next(video.read(AWKWARD / "sdr.mp4"))
    assert sdr.std() == pytest.approx(85, abs=1)
    assert picture.std() == pytest.approx(71, abs=2)  # and 55 if it is taken for SDR

    set_up = video.scaler.cache_info().misses
    assert clip(AWKWARD / "hlg.mp4").float().std() > 62
    assert video.still(AWKWARD / "hlg.mp4", 1).std() > 62
    assert video.scaler.cache_info().misses == set_up


@pytest.mark.slow
def test_a_forked_worker_can_use_its_parents_scalers():
    path = AWKWARD / "hlg.mp4"
    expected = video.still(path, 0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(video.still, [path, 0]).get(timeout=60), expected)


def test_a_picture_does_not_depend_on_those_before_it():
    names = ["good.mp4", "old_444.mp4", "mirrored.jpg", "xvid.avi", "sdr.mp4", "still_end.ogv"]
    frames = [video.decoded_image(AWKWARD / name) for name in names]
    jobs = list(product(frames, [None, (20, 30)]))
    fresh = [video.scaler.cache_clear() or video.rgb(*job) for job in jobs]
    for i in default_rng(0).integers(len(jobs), size=200):
        assert np.array_equal(video.rgb(*jobs[i]), fresh[i])


# --------------------------------------------------------------------------------------------------
# Finding


@pytest.mark.slow
@pytest.mark.parametrize("name, count", [("frames", 1), ("mixed", 3), ("lists/header.csv", 1)])
def test_training_and_scoring_find_the_same_videos(name, count, tiny, command):
    command("surprise.py", "--data", AWKWARD / name, "--copy", "--out", "s.jsonl")
    scored = {Path(line["video"]) for line in read_lines("s.jsonl")}
    source = clips.Videos(clips.Shape(24, 16, 40, FPS), [AWKWARD / name], 1, 1)
    assert set(map(source.path, range(source.count))) == scored and len(scored) == count
    for path in scored:
        assert [number(frame) for frame in clip(path)] == sorted({number(f) for f in clip(path)})


def test_a_clip_of_images_is_consecutive_and_from_anywhere():
    def numbers(folder, seed, fraction=1):
        return [round(60 * read_clock(frame)) for frame in clip(folder, seed, fraction)]

    faces = [clock_face(i / 60) for i in range(20)]
    write_images("long", faces)
    drawn = {tuple(numbers("long", seed)) for seed in range(30)}
    assert drawn == {tuple(range(first, first + 16)) for first in range(5)}
    assert numbers("long", 0, fraction=0.1) == list(range(2, 18))
    assert numbers(write_images("short", faces[:3]), 0) == [0, 1] + [2] * 14


def test_what_is_passed_over_is_told_once(capsys):
    write_images("set", noise(30), "thumbnail{}.jpg")
    for name in ("a.mp4", "b.unusual"):
        shutil.copy(AWKWARD / "good.mp4", f"set/{name}")
    Path("set/notes.txt").touch()
    assert find.videos(Path("set")) == find.videos(Path("set")) == [str(Path.cwd() / "set/a.mp4")]
    [line] = capsys.readouterr().out.splitlines()
    assert "set: passed over 31 files, such as b.unusual" in line

    Path("list.txt").write_text("set/b.unusual 3\n")
    for source in ("list.txt", "set/b.unusual"):
        [path] = find.videos(Path(source))
        assert video.count_frames(Path(path)) == 120


def test_a_thumbnail_among_pairs_is_no_partner(capsys):
    for side in ("possible", "impossible"):
        write_images(f"pairs/{side}", noise(1), "a.jpg")
        shutil.copy(AWKWARD / "good.mp4", f"pairs/{side}/a.mp4")
    found = testsets.own_videos([Path("pairs")])
    assert [one.label["video"] for one in found] == ["possible/a.mp4", "impossible/a.mp4"]
    assert "passed over 2 files" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["colons", "header", "quoted", "two_numbers", "word"])
def test_each_form_of_list_names_its_video(name):
    [path] = find.videos(AWKWARD / f"lists/{name}.csv")
    assert Path(path).samefile(AWKWARD / "good.mp4")


@pytest.mark.parametrize(
    "line, path",
    [
        ("cats, dogs; 2.MP4,playing with pets", "cats, dogs; 2.MP4"),
        ("clips\\a.mp4\t3", "clips/a.mp4"),
        ('"say ""hi"".mp4";3', 'say "hi".mp4'),
        ("a.mp4.d/b.ts 1", "a.mp4.d/b.ts"),
        ("frames/one 300 5", "frames/one"),
        ('"take 2",5', "take 2"),
    ],
)
def test_a_path_ends_where_its_labels_begin(line, path):
    if WINDOWS and '"' in path:
        pytest.skip("no name on Windows has a quote")
    if Path(path).suffix:
        write_video("any.mp4", noise(2))
        Path(path).parent.mkdir(exist_ok=True)
        Path("any.mp4").rename(path)
    else:
        write_images(path, noise(3))
    Path("list.csv").write_text(f"{line}\n;;\n{line}\n")
    assert list(map(Path, find.videos(Path("list.csv")))) == [Path.cwd() / path] * 2


@pytest.mark.parametrize(
    "text",
    [
        "take\ntake 2\n",
        "take 7\ntake 2 7\n",
        'caption,videopath\n"a block slides, and stops",take\n"two\nlines",take 2\n',
        ",path,label\n0,take,1\n1,take 2,0\n",  # as pandas writes it
        "My takes\n\nlabel;path\ncats;take\ndogs;take 2\n;\n",
        "take\tcats\ntake 2\n",
        "```text\ntake\n---\ntake 2\n```\n",
    ],
)
def test_the_path_is_found_by_what_exists(text):
    for folder in ("take", "take 2"):
        write_images(folder, noise(3))
    for label in ("cats", "dogs"):
        Path(label).mkdir()
    Path("list.csv").write_text(text)
    assert find.videos(Path("list.csv")) == [str(Path.cwd() / name) for name in ("take", "take 2")]


def test_a_missing_video_stays_in_its_list_to_be_reported():
    Path("b.mp4").touch()
    Path("list.csv").write_text("path,label\na.mp4,1\nb.mp4,2\nc.mp4\n")
    assert [Path(path).stem for path in find.videos(Path("list.csv"))] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"Some words.\nAnd more, 3\n", "notes.txt: not a list of videos"),
        (b"", "notes.txt: not a list of videos"),
        ("a.mp4".encode("utf-16"), "notes.txt: not a list of paths in UTF-8"),
        (b"a.mp4,b.mp4\n", "notes.txt: names videos in two columns"),
        (b'a.mp4,"open\nb.mp4,2\n', "notes.txt: not a list of paths"),
    ],
)
def test_a_text_that_is_no_list_is_named(content, cause, tiny, refusal):
    Path("notes.txt").write_bytes(content)
    Path("a.mp4").touch()
    Path("b.mp4").touch()
    assert cause in refusal("surprise.py", "--data", "notes.txt")
    assert cause in refusal("train.py", "--data", "notes.txt")


def test_only_the_start_of_a_long_list_is_looked_for(monkeypatch):
    Path("0.mp4").touch()
    Path("list.txt").write_text("".join(f"{i}.mp4 {i % 400}\n" for i in range(20_000)))
    with mock.patch("os.stat", wraps=os.stat) as stat:
        paths = find.videos(Path("list.txt"))
    assert paths == [str(Path.cwd() / f"{i}.mp4") for i in range(20_000)]
    assert stat.call_count < 500


# --------------------------------------------------------------------------------------------------
# Images, animations and freezes


def write_animation(path, numbers):
    """At 10 frames a second. Pillow stores equal frames as one long frame."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    first, *rest = [Image.fromarray(clock_face(i / 60).copy()) for i in numbers]
    first.save(path, save_all=True, append_images=rest, duration=100, lossless=True)
    return Path(path)


def shown_numbers(path, **options):
    return [round(60 * read_clock(picture)) for _, picture in video.read(path, **options)]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["webp", "png"])
def test_animated_images_are_videos(suffix, tiny, command):
    paths = [write_animation(f"out/video_{i:02}.{suffix}", range(i, i + 40)) for i in range(4)]
    write_images("out", noise(1), f"video_04.{suffix}")  # a still, in the same series
    assert find.videos(Path("out")) == [str(path.absolute()) for path in paths]
    assert shown_numbers(paths[1]) == list(range(1, 41))
    numbers = [round(60 * read_clock(frame)) for frame in clip(paths[0])]
    assert set(np.diff(numbers)) == {1, 2} and numbers[-1] - numbers[0] in (28, 29)
    command("surprise.py", "--data", "out", "--copy", "--out", "s.jsonl")
    assert len(read_lines("s.jsonl")) == 4


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
@pytest.mark.parametrize("frozen", [0, 9, 19])
def test_a_freeze_keeps_its_frames(suffix, frozen):
    numbers = sorted([*range(20), *[frozen] * 12])
    path = write_animation(f"freeze.{suffix}", numbers)
    assert Image.open(path).n_frames == 20
    assert shown_numbers(path, skip=1) == shown_numbers(path, fps=10) == numbers
    assert shown_numbers(path, skip=3) == numbers[::3]
    assert (video.count_frames(path), video.length(path)) == pytest.approx((32, 3.2))


def test_a_pair_of_gifs_shows_its_freeze_with_skip(tiny, command):
    write_animation("pairs/possible/a.gif", range(32))
    write_animation("pairs/impossible/a.gif", [*range(10), *[9] * 10, *range(20, 32)])
    flags = ["--skip", 1, "--window", 4, "--contexts", 2, "--copy", "--out", "s.jsonl"]
    command("surprise.py", "--data", "pairs", *flags)
    curves = {line["possible"]: line["surprise"][0] for line in read_lines("s.jsonl")}
    assert len(curves[False]) == len(curves[True]) == 15
    assert min(curves[False]) == 0 < min(curves[True])


def test_theoras_empty_packets_repeat_a_frame():
    path = AWKWARD / "still_end.ogv"
    times, pictures = zip(*video.read(path, skip=1))
    assert times == pytest.approx(np.arange(192) / 24)
    assert np.array_equal(pictures[155], pictures[166]) and (pictures[0] != pictures[99]).any()
    assert (video.count_frames(path), video.length(path)) == pytest.approx((192, 8))
    assert len(list(video.read(path, fps=6))) == 48 and len(clip(path)) == 16


@pytest.mark.parametrize(
    "names, cause",
    [
        (["rgba_{}.png", "depth_{}.png"], "depth_#.png, rgba_#.png"),
        (["{}.png", "{}.jpg"], "#.jpg, #.png"),
        (["cam0_{}.png", "cam1_{}.png"], "cam#_#.png"),
        (["{}.png", "0{}.png"], "#.png"),
        (["0.{}5.png", "1.{}.png"], "#.#.png"),
    ],
)
def test_frames_are_one_numbered_series(names, cause):
    for name in names:
        write_images("set/passes", noise(4), name)
    for reader in (lambda: find.videos(Path("set")), lambda: clip("set/passes")):
        with pytest.raises(BadInput, match=f"passes: its images .{cause}. are not one series"):
            reader()


def test_pictures_thumbnails_and_our_figures_are_not_videos(capsys):
    write_images("set/take", noise(4))
    write_images("set/take", noise(1), "surprise.png")
    write_images("set/take.figures", noise(4))
    write_images("set/Thumbnails", noise(20))
    for name in ("cat.jpg", "dog.jpg", "a7Fq.jpg"):
        write_images("set/covers", noise(1), name)
    assert find.videos(Path("set")) == [str(Path.cwd() / "set/take")]
    assert "passed over 24 files" in capsys.readouterr().out
    assert find.images_in(Path("set/take")) == tuple(f"frame{i}.png" for i in (1, 2, 3, 4))
    for path in ("set/covers/cat.jpg", "set/take/surprise.png"):
        with pytest.raises(BadInput, match="it is a single picture"):
            clip(path)
