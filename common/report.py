"""What a scoring run ends with: tables, figures, or the leaderboard's zip."""

import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import files, plots, tables
from common.scores import Line, Pair

DRAWN = 20  # videos or pairs that get a figure
Stills = Callable[
    [Line, np.ndarray], tuple[list[np.ndarray], str]
]  # pictures, and the unit of time


def stills_of(videos: Sequence[Any]) -> Stills:
    """The pictures of a line come from the video of its name."""
    by_name = {video.label["video"]: video for video in videos}

    def stills(line: Line, times: np.ndarray) -> tuple[list[np.ndarray], str]:
        video = by_name[line["video"]]
        return video.stills(times), video.unit

    return stills


def strip(line: Line, stills: Stills) -> tuple[list[np.ndarray], str]:
    """Eight frames from all along a video."""
    return stills(line, (np.arange(8) + 0.5) / 8 * line["spans"][-1][1])


def figure_path(out: Path, number: int, count: int, kind: str = "") -> Path:
    return files.beside(out, f"{kind}-{number}.png" if count > 1 else f"{kind}.png")


def verdict(possible: float, impossible: float) -> str:
    if impossible == possible:
        return "a tie"
    return "right" if impossible > possible else "wrong"


def draw_pair(pair: Pair, possible: float, impossible: float, stills: Stills, path: Path) -> None:
    (first, unit), (second, _) = (strip(line, stills) for line in pair)
    numbers = f"Avg surprise is {impossible:.4f} if impossible, and {possible:.4f} if possible"
    title = f"The model's verdict is {verdict(possible, impossible)}: {numbers}"
    plots.pair(list(pair), [first, second], unit, title, path)


def each_pair(pairs: list[Pair], averages: np.ndarray, stills: Stills, out: Path) -> None:
    """A verdict and a figure for each. `averages` is (pairs, 2): the possible video's first."""
    rows = []
    for number, (pair, (possible, impossible)) in enumerate(zip(pairs, averages), 1):
        path = figure_path(out, number, len(pairs), "-pair")
        drawn = number <= DRAWN and "spans" in pair.possible  # a language model gives no curves
        if drawn:
            draw_pair(pair, possible, impossible, stills, path)
        cells = [f"{possible:.4f}", f"{impossible:.4f}", verdict(possible, impossible)]
        rows.append([pair.possible["pair"], *cells, str(path) if drawn else ""])
    print(tables.table(["pair", "Avg, possible", "Avg, impossible", "verdict", "figure"], rows))
    for line in (line for pair in pairs for line in pair if "cut" in line):
        print(
            f"{line['video']}: its last {line['cut']} kept frames were cut, to match its partner."
        )


def each_video(lines: list[Line], summaries: np.ndarray, stills: Stills, out: Path) -> None:
    """Avg, Max, the peak and a figure for each unlabelled video. `summaries` is (videos, 2)."""
    rows = []
    for number, (line, (average, highest)) in enumerate(zip(lines, summaries), 1):
        path = figure_path(out, number, len(lines))
        if number <= DRAWN:
            plots.curve(line, *strip(line, stills), path)
        begin, end = line["spans"][np.min(line["surprise"], axis=0).argmax()]
        peak = (
            f"{begin:.1f} to {end:.1f} s" if isinstance(end, float) else f"frames {begin} to {end}"
        )
        cells = [f"{average:.4f}", f"{highest:.4f}", peak]
        rows.append([line["video"], *cells, str(path) if number <= DRAWN else ""])
    print(tables.table(["video", "Avg", "Max", "peak window", "figure"], rows))


def leaderboard(lines: list[Line], summaries: np.ndarray, out: Path) -> None:
    """IntPhys wants plausibilities in [0, 1]. A linear map of surprise keeps both of its errors."""
    whole = 2 * lines[0]["whole"]
    if len(lines) < whole:
        print(f"This is a part of the test set, {len(lines):,} of {whole:,} videos. Submit it all.")
    kinds = [("Avg", ".zip", "relative"), ("Max", "-max.zip", "absolute")]
    for surprise, (name, ending, error) in zip(summaries.T, kinds):
        plausibility = 1 - (surprise - surprise.min()) / (np.ptp(surprise) or 1)
        answer = "".join(f"{line['video']} {p:.15f}\n" for line, p in zip(lines, plausibility))
        path = files.beside(out, ending)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
            file.writestr("answer.txt", answer)
        print(f"For the leaderboard, from {name} (best for its {error} error): {path}")
