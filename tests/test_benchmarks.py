"""Miniatures of the benchmarks, in their exact layouts, from the download to the table."""

import hashlib
import http.server
import io
import itertools
import json
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import posix_only, read_lines
from media import clock_face, noise, read_clock, write_images, write_video
from PIL import Image

import surprise
from data import benchmarks, download, testsets
from data.benchmarks import BENCHMARKS
from data.download import Source


class Server(http.server.BaseHTTPRequestHandler):
    """Serves ./www, with ranges. It hangs up after `limit` bytes, if that is set."""

    limit, ranges, asked = None, True, []

    def do_GET(self):
        path, wanted = Path("www", self.path[1:]), self.headers["Range"] if self.ranges else None
        self.asked.append(wanted)
        if not path.exists():
            return self.send_error(404)
        body = path.read_bytes()[int(wanted[6:-1]) if wanted else 0 :]
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.limit])

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def address(monkeypatch):
    """Every download in these tests goes to this server, under the real file's name."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Server)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    Path("www").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Server, "asked", [])
    monkeypatch.setattr(benchmarks, "PAIR_LISTS", url)
    for name, benchmark in list(BENCHMARKS.items()):
        if isinstance(benchmark.source, Source):
            source = Source(f"{url}/{benchmark.source.url.rsplit('/', 1)[1]}")
            monkeypatch.setitem(BENCHMARKS, name, benchmark._replace(source=source))
    yield url
    server.shutdown()
    server.server_close()


def quadruplet(swaps=(50,)):
    """A and B look alike at first. They stand still, so that copying sees through the splices."""
    a, b = (np.repeat(noise(1, seed), 100, axis=0) for seed in (0, 1))
    a[:10] = b[:10] = 0
    swapped = (np.searchsorted(swaps, np.arange(100), "right") % 2 == 1)[:, None, None, None]
    return {"A": a, "B": b, "AB": np.where(swapped, b, a), "BA": np.where(swapped, a, b)}


def write_scene(folder, order=("AB", "B", "A", "BA"), swaps=(50,), labels=True):
    for number, name in enumerate(order, 1):
        write_images(f"{folder}/{number}/scene", quadruplet(swaps)[name], "scene_{:03}.png")
        if labels:
            status = {"header": {"is_possible": len(name) == 1}}
            Path(f"{folder}/{number}/status.json").write_text(json.dumps(status))


def write_pair(possible, impossible, length, fps):
    write_video(possible, np.repeat(noise(1), length, axis=0), fps)
    write_video(impossible, noise(length), fps)


def write_intphys():
    write_scene("src/dev/O1/01")
    write_scene("src/dev/O3/03", ("A", "BA", "B", "AB"), swaps=(30, 61))
    return shutil.make_archive("www/dev", "gztar", "src")


def write_grasp():
    for scenario in ("GravitySupport", "ObjectPermanence2"):
        write_pair(f"src/level2/P_{scenario}/000.mp4", f"src/level2/IP_{scenario}/000.mp4", 181, 50)


INFLEVEL_HEADER = ",".join(
    f"vid{n}_{key}"
    for n in "12"
    for key in [
        "path",
        "start_priming_1",
        "end_priming_1",
        "start_priming_2",
        "end_priming_2",
        "label",
    ]
)


def write_inflevel():
    trials = {"continuity": [("vv__LR", "vi__LR")], "gravity": [("ui", "uv"), ("cv", "ci")]}
    for category, pairs in trials.items():
        rows = [INFLEVEL_HEADER]
        for thing, (good, bad) in itertools.product(["ball", "absent"], pairs):
            names = [
                f"{category}/center__{category}__cup__{thing}__{trial}.mp4" for trial in (good, bad)
            ]
            rows.append(f"{names[0]},0,0,5,9,possible,{names[1]},0,0,5,9,impossible")
            if thing != "absent":
                write_pair(*(f"src/inflevel_lab/{name}" for name in names), 175, 30)
        Path(f"www/{category}.csv").write_text("\n".join(rows) + "\n")
    write_video("src/inflevel_lab/gravity/in_no_pair.mp4", noise(2))
    shutil.make_archive("www/inflevel_lab", "gztar", "src")


def write_intphys2():
    rows = []
    for scene, number, condition in [
        ("198", 1, "solidity"),
        ("198", 2, "solidity"),
        ("198_0", 1, "permanence"),
    ]:
        files = [f"Videos/{scene}e{number}{i}.mp4" for i in range(2)]
        write_pair(*(f"src/Main/{file}" for file in files), 171, 60)
        for file, side in zip(files, ["Possible", "Impossible"]):
            rows.append(
                f"{scene},{file[7:-4]},{file},Box,{condition},Level_0,{number}_{side},None,Unknown,Fixed"
            )
    header = "SceneIndex,name,file_name,game_name,condition,env,type,occluder,Difficulty,Camera"
    Path("src/Main/metadata.csv").write_text("\n".join([header, *rows[1::2], *rows[::2]]) + "\n")
    shutil.copytree("src/Main", "src/Debug")
    shutil.make_archive("www/IntPhys2", "zip", "src")


def labels(name, root="src"):
    return [one.label for one in testsets.benchmark_videos(name, Path(root))]


@pytest.mark.parametrize(
    "name, write, extent, rows, windows",
    [
        (
            "intphys",
            write_intphys,
            "4 of its 180",
            ["group O1, occluded", "continuity, visible"],
            17,
        ),
        (
            "grasp",
            write_grasp,
            "2 of its 2,048",
            ["group GravitySupport", "support", "object permanence"],
            2,
        ),
        ("inflevel", write_inflevel, "3 of its 2,748", ["gravity, uncut", "object permanence"], 1),
        ("intphys2", write_intphys2, "3 of its 506", ["solidity", "object permanence, fixed"], 2),
    ],
)
def test_from_download_to_table(tiny, command, name, write, extent, rows, windows):
    write()
    root = ["--root", "src"] if name == "grasp" else []
    printed = command("surprise.py", "--data", name, *root, "--copy", "--out", "copy.jsonl")
    assert f"a part of {name}: {extent} pairs" in printed and ("Downloading" in printed) != bool(
        root
    )
    assert {len(line["starts"]) for line in read_lines("copy.jsonl")} == {windows}
    assert "Downloading" not in command(
        "surprise.py", "--data", name, *root, "--out", "model.jsonl"
    )
    assert extent in command("stats.py", "copy.jsonl", "--out", "stats")
    table = json.loads(Path("stats/stats.json").read_text())["files"]["copy.jsonl"]["rows"]
    assert all(table[row]["avg"]["accuracy"]["value"] == 100 for row in ["overall", *rows])


@pytest.mark.parametrize("swaps", [(50,), (31, 60)])
@posix_only
def test_intphys_pairs_are_right_under_every_shuffle(swaps):
    names = ["A", "AB", "B", "BA"]
    write_scene("videos", names, swaps)
    for path in Path("videos/2/scene").iterdir():  # the same pixels, in other bytes
        Image.open(path).save(path, compress_level=0)
    for number, order in enumerate(itertools.permutations(names), 1):
        Path(f"src/O2/{number:02}").mkdir(parents=True)
        for place, name in enumerate(order, 1):
            Path(f"src/O2/{number:02}/{place}").symlink_to(
                Path(f"videos/{names.index(name) + 1}").absolute()
            )
    found = iter(labels("intphys"))
    for order in itertools.permutations(names):
        by_name = dict(zip(order, found))
        assert (
            by_name["A"]["pair"]
            == by_name["AB"]["pair"]
            != by_name["B"]["pair"]
            == by_name["BA"]["pair"]
        )
        assert [by_name[name]["possible"] for name in names] == [True, False, True, False]


@pytest.mark.parametrize(
    "name, write",
    [
        ("intphys", write_intphys),
        ("grasp", write_grasp),
        ("inflevel", write_inflevel),
        ("intphys2", write_intphys2),
    ],
)
def test_either_root_works_and_strays_change_nothing(name, write):
    write()
    clean = labels(name)
    for path in list(Path("src").rglob("*")):
        for stray in [".DS_Store", "Thumbs.db", "__MACOSX/._x.mp4"] if path.is_dir() else []:
            (path / stray).parent.mkdir(exist_ok=True)
            (path / stray).touch()
        if path.suffix == ".mp4":
            path.with_name(f"._{path.name}").touch()
    assert labels(name) == labels(name, f"src/{BENCHMARKS[name].folder}") == clean


@pytest.mark.parametrize(
    "path, content, cause",
    [
        ("2/scene/scene_050.png", None, "scene_050.png: not a readable"),
        ("2/scene/scene_091.png", "junk", "scene_091.png: not a readable"),
        ("3/status.json", None, "3/status.json: is missing"),
        ("3/status.json", "{", "3/status.json: has no header.is_possible"),
        (
            "3/status.json",
            '{"header": {"is_possible": "false"}}',
            "3/status.json: has no header.is_possible",
        ),
        (
            "3/status.json",
            '{"header": {"is_possible": false}}',
            "O1/01: 1 of its videos are possible",
        ),
    ],
)
def test_damage_to_intphys_is_named(tiny, refusal, path, content, cause):
    write_scene("src/O1/01")
    Path("src/O1/01", path).write_text(content) if content else Path("src/O1/01", path).unlink()
    assert cause in refusal("surprise.py", "--data", "intphys", "--root", "src", "--copy")


@pytest.mark.parametrize(
    "name, write, file",
    [
        ("grasp", write_grasp, "level2/P_GravitySupport/000.mp4"),
        ("inflevel", write_inflevel, "inflevel_lab/gravity/center__gravity__cup__ball__uv.mp4"),
        ("intphys2", write_intphys2, "Main/Videos/198e21.mp4"),
    ],
)
def test_a_broken_or_missing_partner_is_named(tiny, refusal, name, write, file):
    write()
    Path("src", file).write_bytes(Path("src", file).read_bytes()[:500])
    assert f"{file}: not a readable" in refusal(
        "surprise.py", "--data", name, "--root", "src", "--copy"
    )
    Path("src", file).unlink()
    assert f"{file}: is missing" in refusal("surprise.py", "--data", name, "--root", "src")


def test_grasp_keeps_the_centre_square():
    wide = np.zeros((48, 64, 3), np.uint8)
    wide[:, 8:56] = 255
    for side in ("P", "IP"):
        write_video(f"src/{side}_Gravity/000.mp4", [wide])
    _, frame = next(
        testsets.benchmark_videos("grasp", Path("src"))[0].pictures(surprise.PROTOCOLS["grasp"])
    )
    assert frame.min() > 240


def test_inflevel_starts_after_the_priming_and_matches_lengths():
    for name, length in [("a__ui", 60), ("a__uv", 72)]:
        write_video(f"src/gravity/{name}.mp4", [clock_face(i / 60) for i in range(length)])
    row = "gravity/a__ui.mp4,0,0,5,19,possible,gravity/a__uv.mp4,0,0,5,24,impossible"
    Path("src/gravity.csv").write_text(f"{INFLEVEL_HEADER}\n{row}\n")
    protocol = replace(surprise.PROTOCOLS["inflevel"], resolution=40)
    kept = [
        [round(60 * read_clock(frame)) for _, frame in one.pictures(protocol)]
        for one in testsets.benchmark_videos("inflevel", Path("src"))
    ]
    assert kept == [list(range(20, 60, 5)), list(range(32, 72, 5))] and not Server.asked


def test_inflevels_three_cameras_are_one_scene():
    Path("src/gravity").mkdir(parents=True)
    rows = [INFLEVEL_HEADER]
    for thing, camera in itertools.product(["ball", "cube"], ["center", "left", "right"]):
        names = [f"gravity/{camera}__gravity__cup__{thing}__{trial}.mp4" for trial in ("ui", "uv")]
        rows.append(f"{names[0]},0,0,5,9,possible,{names[1]},0,0,5,9,impossible")
        for name in names:
            Path("src", name).touch()
    Path("src/gravity.csv").write_text("\n".join(rows))
    found = labels("inflevel")
    scenes = [label["scene"] for label in found]
    assert scenes == [scenes[0]] * 6 + [scenes[6]] * 6 and scenes[0] != scenes[6]
    assert len({label["pair"] for label in found}) == 6


def test_labels_saved_by_a_spreadsheet(tiny, refusal):
    write_intphys2()
    path, clean = Path("src/Main/metadata.csv"), labels("intphys2")
    text = path.read_text()
    quoted = "\n".join(
        ",".join(f'"{cell}"' for cell in row.split(",")) for row in text.splitlines()
    )
    for saved in ["\ufeff" + text.replace("\n", "\r\n"), text.replace(",", ";") + ";;;;\n", quoted]:
        path.write_bytes(saved.encode())
        assert labels("intphys2") == clean
    for saved, cause in [
        (text.encode("utf-16"), "not CSV in UTF-8"),
        (f"My labels\n{text}".encode(), "line 2: has no SceneIndex"),
        (text.replace("198_0,", "198,").encode(), "one possible and one impossible"),
        (text.replace("2_Impossible", "").encode(), "line 3: has no type"),
    ]:
        path.write_bytes(saved)
        line = refusal("surprise.py", "--data", "intphys2", "--root", "src")
        assert "metadata.csv" in line and cause in line


def test_the_test_set_ends_in_the_leaderboards_zip(tiny, command):
    write_scene("src/test/O1/0001", labels=False)
    assert "a part" in command(
        "surprise.py", "--data", "intphys-test", "--root", "src", "--copy", "--out", "t.jsonl"
    )
    curves = [np.min(line["surprise"], axis=0) for line in read_lines("t.jsonl")]
    for archive, how in [("t.zip", np.mean), ("t-max.zip", np.max)]:
        names, values = zip(
            *map(str.split, zipfile.ZipFile(archive).read("answer.txt").decode().splitlines())
        )
        values = np.array(values, dtype=float)
        assert names == tuple(f"O1/0001/{i}" for i in "1234") and (values.min(), values.max()) == (
            0,
            1,
        )
        assert np.corrcoef(values, how(curves, axis=1))[0, 1] == pytest.approx(-1)


def test_sets_without_a_download_get_instructions(tiny, refusal):
    assert "i-machine-think/grasp" in refusal("surprise.py", "--data", "grasp")
    assert "test.O1.tar.gz" in refusal("surprise.py", "--data", "intphys-test")
    assert "runs: holds no videos of intphys" in refusal(
        "surprise.py", "--data", "intphys", "--root", "runs"
    )
    assert not Server.asked


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_off_download_resumes(tiny, attempt, refusal, monkeypatch, address, ranges):
    archive = Path(write_intphys()).read_bytes()
    source = Source(f"{address}/dev.tar.gz", hashlib.sha256(archive).hexdigest())
    monkeypatch.setitem(BENCHMARKS, "intphys", BENCHMARKS["intphys"]._replace(source=source))
    monkeypatch.setattr(Server, "ranges", ranges)
    monkeypatch.setattr(Server, "limit", 3000)
    assert f"broke off with {len(archive) - 3000:,} bytes to go" in refusal(
        "surprise.py", "--data", "intphys"
    )
    monkeypatch.setattr(Server, "limit", None)
    outcome = attempt("surprise.py", "--data", "intphys", "--copy")
    assert not outcome.failure and " into downloads/intphys" in outcome.out
    assert Server.asked == [None, "bytes=2999-" if ranges else None]
    assert [p.name for p in Path("downloads/intphys").iterdir() if p.suffix != ".lock"] == ["dev"]


def test_wrong_downloads_leave_nothing_behind(tiny, refusal, monkeypatch, address):
    assert "404" in refusal("surprise.py", "--data", "intphys")
    archive = Path(write_intphys())
    whole = archive.read_bytes()
    for damaged in [whole[:3000], whole[:-8] + bytes(4) + whole[-4:]]:  # cut short; a wrong CRC
        archive.write_bytes(damaged)
        assert "damaged" in refusal("surprise.py", "--data", "intphys")
    source = Source(f"{address}/dev.tar.gz", "0" * 64)
    monkeypatch.setitem(BENCHMARKS, "intphys", BENCHMARKS["intphys"]._replace(source=source))
    assert "wrong checksum" in refusal("surprise.py", "--data", "intphys")
    assert all(path.suffix == ".lock" for path in Path("downloads/intphys").iterdir())


def test_unpacking_stays_in_its_folder(tiny, refusal):
    with tarfile.open("www/dev.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../../escaped"), io.BytesIO())
    assert "unsafe" in refusal("surprise.py", "--data", "intphys")
    with zipfile.ZipFile("a.zip", "w") as zipped:
        zipped.writestr("../escaped", "")
    download.unpack(Path("a.zip"), Path("inside"))
    assert list(Path().rglob("escaped")) == [Path("inside/escaped")]
