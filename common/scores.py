"""The scores file: JSON Lines, one line a video. docs/formats.md says what each key means.

Also the first steps from it: a video's Avg and Max (S3), and pair accuracy.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.cli import BadInput, counted

FORMAT = 1
AVG, MAX = 0, 1
POSSIBLE, IMPOSSIBLE = 0, 1
LOWEST = -1  # in place of a context: the minimum over all of them, window by window
PERTURBATIONS = ("visual", "physical")  # the groups of LeWorldModel's test

LABELS = (
    "video",
    "scene",
    "pair",
    "group",
    "properties",
    "tags",
    "dataset",
    "whole",
    "model",
    "contexts",
)

Line = dict[str, Any]


def summarise(lines: list[Line]) -> np.ndarray:
    """Avg and Max surprise (S3), as [video, AVG or MAX, each context and then LOWEST]."""
    curves = np.concatenate(
        [line["surprise"] for line in lines], axis=1, dtype=float
    ).T  # end to end
    curves = np.column_stack([curves, curves.min(axis=1)])
    lengths = np.array([len(line["surprise"][0]) for line in lines])
    sums, peaks = (how.reduceat(curves, lengths.cumsum() - lengths) for how in (np.add, np.maximum))
    return np.stack([sums / lengths[:, None], peaks], axis=1)


@dataclass
class Pairs:
    """The labelled videos of a scores file."""

    labels: list[Line]  # from each pair's impossible line
    values: np.ndarray  # [pair, POSSIBLE or IMPOSSIBLE, AVG or MAX, context]

    def column(self, key: str) -> np.ndarray:
        return np.array([label[key] for label in self.labels])

    @property
    def contexts(self) -> list[int]:
        return self.labels[0]["contexts"]

    @property
    def videos(self) -> set[tuple[str, str]]:
        """What the file covers: each pair's name, with that of its impossible video."""
        return {(label["pair"], label["video"]) for label in self.labels}

    def only(self, videos: set[tuple[str, str]]) -> "Pairs":
        kept = [i for i, one in enumerate(self.labels) if (one["pair"], one["video"]) in videos]
        return Pairs([self.labels[i] for i in kept], self.values[kept])

    def labelled_like(self, other: "Pairs") -> "Pairs":
        """With another file's groups, properties and tags for the same videos, so that rows match."""
        return Pairs([label | {"contexts": self.contexts} for label in other.labels], self.values)

    def wins(self, how: int = AVG, context: int = LOWEST, tie: float = 0.5) -> np.ndarray:
        """1 for each pair whose impossible video is the more surprising, and 0 if it is the less."""
        possible, impossible = self.values[:, :, how, context].T
        return (impossible > possible) + tie * (impossible == possible)

    def subsets(self) -> dict[str, list[np.ndarray]]:
        """The rows of a table: all pairs, each group and each property, whole and by tag.

        A row is a list of its groups' pairs, because its figure is the plain mean over its groups.
        """
        rows: dict[tuple[int, str, str], dict[str, list[int]]] = defaultdict(dict)
        for i, label in enumerate(self.labels):
            group, properties = label["group"], label.get("properties", [])
            names = [(0, "overall"), (1, f"group {group}"), *((2, name) for name in properties)]
            names = (
                names[1:2] if group in PERTURBATIONS else names
            )  # those are never averaged together
            for kind, name in set(names):
                for tag in {"", *label.get("tags", [])}:
                    rows[kind, name, tag].setdefault(group, []).append(i)
        return {
            f"{name}, {tag}" if tag else name: [np.array(members) for members in groups.values()]
            for (kind, name, tag), groups in sorted(rows.items())
            if kind != 1 or rows.get((2, name.removeprefix("group "), tag)) != groups  # said once
        }

    def accuracy(self, groups: list[np.ndarray], context: int = LOWEST) -> float:
        """The headline, in percent: Avg surprise, the minimum over contexts, a tie counting half."""
        wins = self.wins(AVG, context)
        return 100 * float(np.mean([wins[members].mean() for members in groups]))

    @property
    def is_part(self) -> bool:
        return len(self.labels) < self.labels[0].get("whole", 0)

    def extent(self) -> str:
        count, first = len(self.labels), self.labels[0]
        if self.is_part:
            return f"a part of {first.get('dataset')}: {count:,} of its {first['whole']:,} pairs"
        return counted(count, "pair") + (f" of {first['dataset']}" if "dataset" in first else "")


def pair_up(lines: list[Line], path: Path | str) -> Pairs:
    halves: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        if "pair" in line:
            halves[line["pair"]].append(line)
    if not halves:
        raise BadInput(f"{path}: holds no labelled pairs, so there is no accuracy to measure")
    labels, ordered = [], []
    contexts = next(iter(halves.values()))[0]["contexts"]
    for name, pair in sorted(halves.items()):
        pair.sort(key=lambda line: not line["possible"])
        if [line["possible"] for line in pair] != [True, False]:
            found = ", ".join(line["video"] for line in pair[:4])
            way_out = "it needs one possible video and one impossible"
            raise BadInput(f"{path}: pair {name} consists of {found}; {way_out}")
        if any(line["contexts"] != contexts for line in pair):
            raise BadInput(f"{path}: pair {name} has other contexts than the rest; split the file")
        labels.append({key: pair[1][key] for key in LABELS if key in pair[1]})
        ordered += pair
    return Pairs(labels, summarise(ordered).reshape(len(labels), 2, 2, -1))


def trajectories(lines: list[Line]) -> dict[str, np.ndarray] | None:
    """The curves of a perturbation test, by kind and then scene. None, if the lines are anything else."""
    kinds: dict[str, dict[str, np.ndarray]] = {name: {} for name in ("untouched", *PERTURBATIONS)}
    for line in lines:
        if line.get("group") not in PERTURBATIONS or "pair" not in line:
            return None
        kind = "untouched" if line["possible"] else line["group"]
        kinds[kind][line["scene"]] = np.min(line["surprise"], axis=0)
    kinds = {name: curves for name, curves in kinds.items() if curves}
    scenes = sorted(set.intersection(*map(set, kinds.values())))
    if len({len(curves[scene]) for curves in kinds.values() for scene in scenes}) != 1:
        return None
    return {name: np.array([curves[scene] for scene in scenes]) for name, curves in kinds.items()}


def read(path: Path) -> list[Line]:
    if not path.is_file():
        raise BadInput(f"{path}: no such scores file; surprise.py writes one")
    with path.open("rb") as file:
        return [parse(row, path, number) for number, row in enumerate(file, 1) if row.strip()]


def parse(row: bytes, path: Path, number: int) -> Line:
    try:
        line = json.loads(row)
    except ValueError:
        cause = "is not JSON; if a run was killed while writing it, run that command again"
        raise BadInput(f"{path}: line {number} {cause}") from None
    if problem := fault(line):
        raise BadInput(f"{path}: line {number} {problem}; see docs/formats.md")
    return line


def fault(line: Any) -> str | None:
    if not isinstance(line, dict) or line.get("format") != FORMAT:
        return f"is not a line of scores in format {FORMAT}"
    kinds: dict[str, type] = {"video": str, "contexts": list, "surprise": list}
    if "pair" in line or "possible" in line:
        kinds |= {"pair": str, "possible": bool, "scene": str, "group": str}
    for key, kind in kinds.items():
        if not isinstance(line.get(key), kind):
            return f'needs a "{key}" of type {kind.__name__}'
    for key in ("properties", "tags"):
        names = line.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return f'needs a list of names as its "{key}"'
    try:
        curves = np.asarray(line["surprise"]).astype(
            float, casting="same_kind", copy=False
        )  # no text
    except (TypeError, ValueError):
        curves = np.empty(0)
    if curves.ndim != 2 or len(curves) != len(line["contexts"]) or not curves.size:
        return 'needs a "surprise" with an equally long row of numbers for each context'
    return None if np.isfinite(curves).all() else "has a surprise that is not a finite number"
