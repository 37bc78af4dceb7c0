"""What a scoring run ends with: a table, a curve for each own video, or the leaderboard's zip."""

import zipfile
from pathlib import Path

import numpy as np

from common import plots, scores
from common.scores import AVG, LOWEST, MAX, Line
from common.tables import table
from data import video
from data.episodes import Episode
from data.footage import Video

DRAWN = 20  # unlabelled videos that get a figure


def report(out: Path, videos: list[Video], lines: list[Line]) -> None:
    """Only the first process has lines to report."""
    if lines and lines[0].get("dataset") == "intphys-test":
        return leaderboard(out, lines)
    if any("pair" in line for line in lines):
        pairs = scores.pair_up(lines, out)
        rows = [
            [name, str(sum(map(len, groups))), f"{pairs.accuracy(groups):.1f}"]
            for name, groups in pairs.subsets().items()
        ]
        print(table([pairs.extent(), "pairs", "accuracy, %"], rows))
        print(f"For intervals, tests and a figure: python stats.py {out}")
    if own := [(one, line) for one, line in zip(videos, lines) if "pair" not in line]:
        rows = []
        for number, (one, line) in enumerate(own, 1):
            clocked = isinstance(one.source, Path) and not one.images
            begin, end = line["spans"][np.min(line["surprise"], axis=0).argmax()]
            peak = f"{begin:.1f} to {end:.1f} s" if clocked else f"frames {begin} to {end}"
            average, highest = scores.summarise([line])[0, :, LOWEST]
            figure = out.with_name(
                f"{out.stem}-{number}.png" if len(own) > 1 else f"{out.stem}.png"
            )
            if number <= DRAWN:
                times = (np.arange(8) + 0.5) / 8 * line["spans"][-1][1]
                plots.curve(line, stills(one, times), "seconds" if clocked else "frame", figure)
            rows.append(
                [
                    line["video"],
                    f"{average:.4f}",
                    f"{highest:.4f}",
                    peak,
                    str(figure) * (number <= DRAWN),
                ]
            )
        print(table(["video", "Avg", "Max", "peak window", "figure"], rows))


def stills(one: Video, times: np.ndarray) -> list[np.ndarray]:
    if isinstance(one.source, Episode):
        return list(one.source.pixels(128).numpy()[times.round().astype(int)])
    assert isinstance(one.source, Path)
    if one.images:
        return [video.image(one.source / one.images[round(time)]) for time in times]
    return [still(one.source, time) for time in times]


def still(path: Path, time: float) -> np.ndarray:
    with video.opened(path) as file:
        [(_, frame)] = video.sample(file, time)
        height, width = video.upright_size(frame)
        return video.rgb(frame, video.VideoReformatter(), (240, max(1, 240 * width // height)))


def leaderboard(out: Path, lines: list[Line]) -> None:
    """IntPhys wants plausibilities in [0, 1]. A linear map of surprise keeps both of its errors."""
    if len(lines) < (whole := 2 * lines[0]["whole"]):
        print(
            f"This is a part of the test set, {len(lines):,} of {whole:,} videos. Submit all of it."
        )
    summaries = scores.summarise(lines)
    for how, name, best in [(AVG, out.stem, "relative"), (MAX, f"{out.stem}-max", "absolute")]:
        surprise = summaries[:, how, LOWEST]
        plausibility = 1 - (surprise - surprise.min()) / (np.ptp(surprise) or 1)
        answer = "".join(f"{line['video']} {p:.15f}\n" for line, p in zip(lines, plausibility))
        with zipfile.ZipFile(
            path := out.with_name(f"{name}.zip"), "w", zipfile.ZIP_DEFLATED
        ) as file:
            file.writestr("answer.txt", answer)
        print(
            f"For the leaderboard, from {['Avg', 'Max'][how]} (best for its {best} error): {path}"
        )
