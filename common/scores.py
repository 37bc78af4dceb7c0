"""Scores files: reading them, pairing their videos up, and telling which files may stand together.

A file is JSON Lines, one line a video, and docs/reference.md says what each key means. The
measuring is in stats.py.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, combinations, product
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from common.cli import BadInput, command, counted

FORMAT = 1
BASELINES = ("untrained", "copy", "copy-latents")  # as a line's "model"
PERTURBATIONS = ("visual", "physical")  # the groups of LeWorldModel's test

Line = dict[str, Any]
Item = TypeVar("Item")


class Pair(NamedTuple):
    """Two videos that differ by a violation. A pair's labels are those of its impossible video."""

    possible: Line
    impossible: Line

    @property
    def scene(self) -> str:
        """Pairs of one scene are one piece of evidence."""
        scene = self.impossible["scene"]
        if self.impossible.get("dataset") == "inflevel":  # older files have a scene for each camera
            return inflevel_event(scene)
        return scene


@dataclass
class File:
    path: str
    pairs: list[Pair]
    origin: Line  # the model and the protocol, of which a file has one
    name: str  # in tables and figures
    rows: Line = field(default_factory=dict)  # what stats.py measures, for each of `subsets`

    def accuracy(self, row: str) -> Line:
        return self.rows[row]["avg"]["accuracy"]


Files = list[File]


def split(items: list[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    """The items, in a list for each value of the key."""
    lists = defaultdict(list)
    for item in items:
        lists[key(item)].append(item)
    return lists


def inflevel_event(video: str) -> str:
    """InfLevel films each event with three cameras. This is a video's name without its camera."""
    return re.sub(r"\b(center|left|right)__", "", video)


# ---- Reading -------------------------------------------------------------------------------------

NAMES = ("video", "pair", "scene", "group", "dataset", "model", "run", "checksum")
TYPES: dict[str, Any] = {
    **dict.fromkeys(NAMES, str),
    "properties": list,
    "tags": list,
    "possible": bool,
    "settings": dict,
    "step": Number,
    "whole": Number,
}


def load(paths: list[str], may_lack_pairs: Collection[str] = ()) -> Files:
    files: Files = []
    for path in paths:
        lines = read(path)
        if any(os.path.samefile(path, file.path) for file in files):
            raise BadInput(f"{path}: is named twice, and would count twice; name it once")
        if path in may_lack_pairs and not any("pair" in line for line in lines):
            print(f"{path} has no labelled pairs, and is left out.")
            continue
        pairs = pair_up(lines, path)
        facts = origin(pairs[0].possible)
        files.append(File(path, pairs, facts, facts["model"] or path))
    return files


def read(path: Path | str) -> list[Line]:
    if not os.path.isfile(path):
        raise BadInput(f"{path}: no such scores file; `{command('surprise')}` writes one")
    data = Path(path).read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # PowerShell's > writes UTF-16
    except UnicodeError:
        raise BadInput(f"{path}: is not text in UTF-8; save it as that") from None
    rows = enumerate(text.split("\n"), 1)
    return [parse(row, path, number) for number, row in rows if row.strip()]


def parse(row: bytes | str, path: Path | str, number: int) -> Line:
    where = f"{path}: line {number}"
    try:
        found = json.loads(row)
    except ValueError:
        raise BadInput(
            f"{where} is not JSON; the file needs one object a line, or if a run was killed while "
            "writing it, run that command again"
        ) from None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise BadInput(f"{where} is not a line of scores in format {FORMAT}; see docs/reference.md")

    # pandas writes null for a key that a line lacked, and 1 or 1.0 for both the name "1" and true.
    line = {key: value for key, value in found.items() if value is not None}
    for key in NAMES:
        if isinstance(line.get(key), (int, float)):
            line[key] = str(line[key]).removesuffix(".0")
    if line.get("possible") in (0, 1):
        line["possible"] = bool(line["possible"])

    if need := lacking(line):
        raise BadInput(f"{where} needs {need}; see docs/reference.md")
    return line


def lacking(line: Line) -> str | None:
    """What a line needs and does not have, if anything."""
    keys = {"video", *line}
    if keys & {"pair", "possible"}:
        keys |= {"pair", "possible", "scene", "group"}
    for key, kind in TYPES.items():
        if key in keys and not isinstance(line.get(key), kind):
            return f'a "{key}" of type {kind.__name__}'

    with suppress(KeyError, TypeError, ValueError):  # np.isfinite refuses text, even "0.5"
        (contexts,) = np.isfinite(line["contexts"]).shape
        finite = np.isfinite(line["surprise"])
        if finite.shape[:-1] == (contexts,) and finite.size and finite.all():
            return None
    return 'a "surprise" with an equally long row of finite numbers for each number in "contexts"'


def pair_up(lines: list[Line], path: Path | str) -> list[Pair]:
    """The labelled videos, as pairs in the order of their names."""
    labelled = [line for line in lines if "pair" in line]
    if not labelled:
        raise BadInput(f"{path}: holds no labelled pairs, so there is no accuracy to measure")

    # A run may be renamed, so its name counts only where no fingerprint says what it is.
    names = ["model", "step", "run"] if origin(labelled[0])["weights"] else []
    if found := differences({line["video"]: origin(line) for line in labelled}, *names):
        raise BadInput(f"{path}: mixes two models or protocols ({found}); give each its own file")

    labelled.sort(key=lambda line: not line["possible"])
    pairs = []
    for name, videos in sorted(split(labelled, lambda line: line["pair"]).items()):
        if [line["possible"] for line in videos] != [True, False]:
            raise BadInput(f"{path}: pair {name} needs one possible video and one impossible")
        pairs.append(Pair(*videos))
    return pairs


# ---- What a file covers --------------------------------------------------------------------------


def extent(pairs: list[Pair]) -> str:
    """How many pairs of what, so that a part of a set is never reported as the whole."""
    dataset = pairs[0].impossible.get("dataset", "the set")
    whole = max(pair.impossible.get("whole", 0) for pair in pairs)  # a folder may have grown
    if len(pairs) < whole:
        return f"a part of {dataset}: {len(pairs):,} of its {whole:,.0f} pairs"
    return f"{counted(len(pairs), 'pair')} of {dataset}".removesuffix(" of the set")


def subsets(pairs: list[Pair]) -> dict[str, list[np.ndarray]]:
    """The rows of a table: all pairs, each group and each property, whole and by tag.

    A row, such as "solidity, occluded", holds the indices of each of its groups' pairs.
    """
    # Recolouring is meant not to surprise and teleporting is, so their mean would say nothing.
    pooled = not trajectories(pairs).keys() >= set(PERTURBATIONS)

    rows: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for index, (_, video) in enumerate(pairs):
        group = video["group"]
        names = ["overall", *sorted(map(str, video.get("properties", [])))] if pooled else []
        endings = [""] + [f", {tag}" for tag in video.get("tags", [])]
        for name, ending in dict.fromkeys(product([*names, f"group {group}"], endings)):
            rows[name + ending].setdefault(group, []).append(index)

    for name in list(rows):  # a group that is also a property is listed once, as the property
        if rows.get(f"group {name}") == rows.get(name):
            rows.pop(f"group {name}", None)
    return {name: [np.array(group) for group in row.values()] for name, row in rows.items()}


def trajectories(pairs: list[Pair]) -> dict[str, np.ndarray]:
    """A perturbation test's curves by kind, each (scenes, steps). Empty for any other scores."""
    curves: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for pair in pairs:
        kind = pair.impossible["group"]
        # surprise.py gives a user's own videos a checksum and no data set, however they are named.
        own = "checksum" in pair.impossible and "dataset" not in pair.impossible
        lengths = {len(line["surprise"][0]) for line in pair + pairs[0]}
        if kind not in PERTURBATIONS or own or len(lengths) > 1:
            return {}

        # A scene has one untouched trajectory, which is perturbed once in each way.
        possible, impossible = (np.array(line["surprise"]).min(axis=0) for line in pair)
        untouched = curves["untouched"].setdefault(pair.scene, possible)
        if pair.scene in curves[kind] or not np.allclose(possible, untouched, rtol=1e-2):
            return {}
        curves[kind][pair.scene] = impossible

    scenes = sorted(set.intersection(*map(set, curves.values())))
    kinds = [kind for kind in ("untouched", *PERTURBATIONS) if scenes and kind in curves]
    return {kind: np.array([curves[kind][scene] for scene in scenes]) for kind in kinds}


# ---- Which files may stand together. A name is not the thing, so this goes by their lines. -------

NETWORK = ("model", "run", "step", "weights", "seed")  # who scored, as against how


def origin(line: Line) -> dict[str, Any]:
    """All that a line says of the model and the protocol that made it."""
    facts = {key: line.get(key) for key in NETWORK}
    if facts["model"]:
        facts["baseline"] = facts["model"] if facts["model"] in BASELINES else None
    for key, value in line.get("settings", {}).items():
        facts[key] = round(value, 6) if isinstance(value, float) else value  # pandas drops digits
    return facts | {"contexts": line["contexts"]}


def differences(origins: dict[str, Line], *may_differ: str) -> str:
    """In words, how some named origins differ. A setting that one lacks is no difference."""
    stated: Line = {}
    found: Line = {}
    for name, facts in origins.items():
        for key, value in facts.items():
            first, expected = stated.setdefault(key, (name, value))
            if value != expected and key not in may_differ:
                found.setdefault(key, f"{first} and {name} differ in {key}: {expected} and {value}")
    return "; ".join(found.values())


def unlike(files: Files, *may_differ: str) -> str:
    """The one question behind every check of files. Empty if they differ in nothing else."""
    return differences({file.path: file.origin for file in files}, *may_differ)


def why_not_seeds(files: Files) -> str:
    """Why these files cannot be independent runs of one recipe. Empty if they can."""
    for first, second in combinations(files, 2):
        a, b = first.origin, second.origin
        same = {key for key in NETWORK if a[key] == b[key]}
        if a["weights"] and same >= {"weights", "seed"}:
            return f"{first.path} and {second.path} come from the same weights"
        one_run = "run" in same and (a["run"] or "model" in same)
        if one_run and "step" not in same and a["model"] not in BASELINES:
            return f"{first.path} and {second.path} are two steps of one run"
    return unlike(files, *NETWORK, "dtype")


def require_seeds(files: Files) -> None:
    if cause := why_not_seeds(files):
        raise BadInput(f"{cause}, so they are not seeds of one model; leave one out")


def shared(files: Files) -> set[str]:
    """The names of the pairs that every file has. A line with no checksum is taken at its word."""
    names = set.intersection(*({pair.possible["pair"] for pair in file.pairs} for file in files))
    stated: dict[tuple, str] = {}
    for file in files:
        for line in chain(*file.pairs):
            for key in line.keys() & {"video", "checksum"}:
                if stated.setdefault((line["pair"], line["possible"], key), line[key]) != line[key]:
                    names.discard(line["pair"])
    return names


def cut(files: Files, names: set[str]) -> None:
    """Leave the files only these pairs, which they share."""
    if not names:
        raise BadInput(
            f"{files[0].path} and the other files have no pair in common, by names and checksums; "
            "score the same videos with each model"
        )
    for file in files:
        if len(file.pairs) > len(names):
            print(f"{file.path}: only the {len(names):,} pairs in all the files are used.")
            file.pairs = [pair for pair in file.pairs if pair.possible["pair"] in names]


def tell_apart(files: Files) -> None:
    """Files that would go by the same name go by their paths."""
    names = [file.name for file in files]
    for file in files:
        if names.count(file.name) > 1:
            file.name = file.path
