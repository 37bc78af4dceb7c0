"""The scores file: JSON Lines, one line a video. docs/formats.md says what each key means.

Here its lines are read, checked and paired up. The measuring is in stats.py.
"""

import codecs
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.cli import BadInput, command, counted

FORMAT = 1
BASELINES = ("untrained", "copy", "copy-latents")  # as a line's "model"
PERTURBATIONS = ("visual", "physical")  # the groups of LeWorldModel's test

Line = dict[str, Any]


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


def inflevel_event(video: str) -> str:
    """InfLevel films each event with three cameras. This is a video's name without its camera."""
    return re.sub(r"\b(center|left|right)__", "", video)


# ---- Reading -------------------------------------------------------------------------------------


def read(path: Path | str) -> list[Line]:
    path = Path(path)
    if not path.is_file():
        raise BadInput(f"{path}: no such scores file; `{command('surprise')}` writes one")
    lines: list[Line] = []
    with path.open("rb") as file:
        for number, row in enumerate(file, 1):
            if not row.strip():
                continue
            line = parse(row, path, number)
            # Much of a line repeats the one before. Holding that once halves a large file's memory.
            for key in ("starts", "spans", "settings"):
                if lines and key in line and line[key] == lines[-1].get(key):
                    line[key] = lines[-1][key]
            lines.append(line)
    return lines


def parse(row: bytes, path: Path | str, number: int) -> Line:
    try:
        line = json.loads(row.removeprefix(codecs.BOM_UTF8).decode())
    except ValueError:
        raise BadInput(
            f"{path}: line {number} is not JSON in UTF-8; save the file as that, with one object "
            "a line, or if a run was killed while writing it, run that command again"
        ) from None
    problem = fault(line)
    if problem:
        raise BadInput(f"{path}: line {number} {problem}; see docs/formats.md")
    return line


REQUIRED: dict[str, type] = {"video": str, "contexts": list, "surprise": list}
LABELLED: dict[str, type] = {"pair": str, "possible": bool, "scene": str, "group": str}
OPTIONAL: dict[str, type] = {"dataset": str, "model": str, "settings": dict}


def fault(line: Any) -> str | None:
    """What is wrong with a line, if anything."""
    if not isinstance(line, dict) or line.get("format") != FORMAT:
        return f"is not a line of scores in format {FORMAT}"

    types = REQUIRED | {key: kind for key, kind in OPTIONAL.items() if line.get(key) is not None}
    if "pair" in line or "possible" in line:
        types |= LABELLED
    for key, kind in types.items():
        if not isinstance(line.get(key), kind):
            return f'needs a "{key}" of type {kind.__name__}'
    for key in ("properties", "tags"):
        names = line.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return f'needs a list of names as its "{key}"'
    for key in ("whole", "step"):
        if not isinstance(line.get(key), int | float | None):
            return f'needs a number as its "{key}"'
    contexts = line["contexts"]
    if not all(isinstance(frames, int | float) for frames in contexts):
        return 'needs a list of numbers as its "contexts"'

    try:
        # This cast refuses text, even "0.5".
        curves = np.asarray(line["surprise"]).astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        curves = np.empty(0)
    if curves.ndim != 2 or len(curves) != len(contexts) or not curves.size:
        return 'needs a "surprise" with an equally long row of numbers for each context'
    if not np.isfinite(curves).all():
        return "has a surprise that is not a finite number"
    return None


# ---- Pairing up ----------------------------------------------------------------------------------


def pair_up(lines: list[Line], path: Path | str) -> list[Pair]:
    """The labelled videos, as pairs in the order of their names."""
    labelled = [line for line in lines if "pair" in line]
    if not labelled:
        raise BadInput(f"{path}: holds no labelled pairs, so there is no accuracy to measure")

    first = labelled[0]
    expected = origin(first)
    by_name = defaultdict(list)
    for line in labelled:
        changes = differences(expected, origin(line))
        if changes:
            raise BadInput(
                f"{path}: mixes two models or protocols, as {first['video']} and {line['video']} "
                f"differ in {', '.join(changes)}; give each its own file"
            )
        if line["contexts"] != first["contexts"]:
            raise BadInput(
                f"{path}: pair {line['pair']} has other contexts than the rest; split the file"
            )
        by_name[line["pair"]].append(line)

    pairs = []
    for name, videos in sorted(by_name.items()):
        possible = [line for line in videos if line["possible"]]
        impossible = [line for line in videos if not line["possible"]]
        if len(possible) != 1 or len(impossible) != 1:
            found = ", ".join(line["video"] for line in videos[:4])
            raise BadInput(
                f"{path}: pair {name} consists of {found}; "
                "it needs one possible video and one impossible"
            )
        pairs.append(Pair(possible[0], impossible[0]))
    return pairs


def origin(line: Line) -> dict[str, Any]:
    """All that a line says of the model and the protocol that made it."""
    settings = line.get("settings") or {}
    # A run may be renamed, so its name counts only where no fingerprint says what it is.
    if "weights" in settings:
        return settings
    return {"model": line.get("model"), "step": line.get("step"), "weights": None} | settings


def differences(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    """In words, where two dictionaries disagree. What only one of them states is left out."""
    return [f"{key} ({a[key]} and {b[key]})" for key in a if key in b and a[key] != b[key]]


def extent(pairs: list[Pair]) -> str:
    """How many pairs of what, so that a part of a set is never reported as the whole."""
    line = pairs[0].impossible
    dataset = line.get("dataset")
    if is_part(pairs):
        return f"a part of {dataset or 'the set'}: {len(pairs):,} of its {line['whole']:,.0f} pairs"
    if dataset:
        return f"{counted(len(pairs), 'pair')} of {dataset}"
    return counted(len(pairs), "pair")


def is_part(pairs: list[Pair]) -> bool:
    return len(pairs) < (pairs[0].impossible.get("whole") or 0)


# ---- The rows of a table -------------------------------------------------------------------------

Section = dict[tuple[str, str], dict[str, list[int]]]  # (name, tag) to each group's indices


def subsets(pairs: list[Pair]) -> dict[str, list[np.ndarray]]:
    """All pairs, each group and each property, both whole and by tag ("solidity, occluded").

    A row holds the indices of each of its groups' pairs, as its figure is a mean over its groups.
    """
    # Recolouring is meant not to surprise and teleporting is, so their mean would say nothing.
    pooled = not shares_untouched(pairs)

    overall: Section = defaultdict(dict)
    groups: Section = defaultdict(dict)
    properties: Section = defaultdict(dict)
    for index, pair in enumerate(pairs):
        group = pair.impossible["group"]
        for tag in {"", *pair.impossible.get("tags", [])}:
            groups[group, tag].setdefault(group, []).append(index)
            if pooled:
                overall["overall", tag].setdefault(group, []).append(index)
                for name in property_rows(pair):
                    properties[name, tag].setdefault(group, []).append(index)

    # A group that is a property of the same name is listed once, as the property.
    distinct = {
        (f"group {group}", tag): members
        for (group, tag), members in groups.items()
        if properties.get((group, tag)) != members
    }
    rows = {}
    for section in (overall, distinct, properties):
        for (name, tag), members in sorted(section.items()):
            title = f"{name}, {tag}" if tag else name
            rows[title] = [np.array(indices) for indices in members.values()]
    return rows


def property_rows(pair: Pair) -> set[str]:
    """The rows for a pair's properties. One that is called "overall" must not displace that row."""
    names = pair.impossible.get("properties", [])
    return {"property overall" if name == "overall" else name for name in names}


# ---- Perturbation tests --------------------------------------------------------------------------


def shares_untouched(pairs: list[Pair]) -> bool:
    """Are these visual and physical changes to the same trajectories, and not just so named?"""
    if {pair.impossible["group"] for pair in pairs} != set(PERTURBATIONS):
        return False
    untouched: dict[str, dict[str, Line]] = {group: {} for group in PERTURBATIONS}
    for pair in pairs:
        untouched[pair.impossible["group"]][pair.scene] = pair.possible
    visual, physical = untouched.values()
    scenes = visual.keys() & physical.keys()
    return bool(scenes) and all(same_video(visual[scene], physical[scene]) for scene in scenes)


def same_video(a: Line, b: Line) -> bool:
    if a.get("checksum") and b.get("checksum"):
        return a["checksum"] == b["checksum"]
    if np.shape(a["surprise"]) != np.shape(b["surprise"]):
        return False
    return np.allclose(a["surprise"], b["surprise"], rtol=1e-3)


def trajectories(pairs: list[Pair]) -> dict[str, np.ndarray] | None:
    """A perturbation test's curves by kind, each (scenes, steps). None for any other scores."""
    groups = {pair.impossible["group"] for pair in pairs}
    # surprise.py gives a user's own videos a checksum and no data set, however they are named.
    own = "checksum" in pairs[0].impossible and "dataset" not in pairs[0].impossible
    one_kind = len(groups) == 1 and groups <= set(PERTURBATIONS) and not own
    if not one_kind and not shares_untouched(pairs):
        return None

    kinds = ["untouched", *(group for group in PERTURBATIONS if group in groups)]
    curves: dict[str, dict[str, np.ndarray]] = {kind: {} for kind in kinds}
    for pair in pairs:
        group = pair.impossible["group"]
        if pair.scene in curves[group]:
            return None  # a trajectory is perturbed once in each way
        curves["untouched"][pair.scene] = np.array(pair.possible["surprise"]).min(axis=0)
        curves[group][pair.scene] = np.array(pair.impossible["surprise"]).min(axis=0)

    scenes = sorted(set.intersection(*(set(by_scene) for by_scene in curves.values())))
    lengths = {len(curves[kind][scene]) for kind in kinds for scene in scenes}
    if len(lengths) != 1:
        return None
    return {kind: np.array([curves[kind][scene] for scene in scenes]) for kind in kinds}


def steps(pairs: list[Pair], curves: dict[str, np.ndarray]) -> list[float]:
    """What to call each step of those curves: the frame that it predicts, where the lines say."""
    count = curves["untouched"].shape[1]
    line = pairs[0].possible
    for named in ([span[1] for span in line.get("spans", [])], line.get("starts", [])):
        if len(named) == count:
            return named
    return list(range(count))
