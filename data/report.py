"""What a scoring run ends with: a table, a curve for each own video, or the leaderboard's zip."""

import itertools
import zipfile
from pathlib import Path

import numpy as np

from data import scores, video
from data.footage import Protocol, Video
from data.printout import table
from data.scores import AVG, LOWEST, MAX, Line


def report(out: Path, videos: list[Video], lines: list[Line], protocol: Protocol) -> None:
    if lines[0].get("dataset") == "intphys-test":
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
            figure = out.with_name(f"{out.stem}-{number}.png" if len(own) > 1 else f"{out.stem}.png")
            draw_curve(one, line, protocol, figure)
            average, highest = scores.summarise(line)[:, LOWEST]
            rows.append([line["video"], f"{average:.4f}", f"{highest:.4f}", peak(one, line), str(figure)])
        print(table(["video", "Avg", "Max", "peak window", "figure"], rows))


def peak(one: Video, line: Line) -> str:
    begin, end = line["spans"][np.min(line["surprise"], axis=0).argmax()]
    return f"frames {begin} to {end}" if one.images else f"{begin:.1f} to {end:.1f} s"


def draw_curve(one: Video, line: Line, protocol: Protocol, path: Path) -> None:
    """The surprise of each window, at its middle, under a strip of the frames of those times."""
    from matplotlib.figure import Figure  # slow to import, and most runs draw nothing

    spans, curves = np.array(line["spans"]), np.array(line["surprise"])
    middles, lowest, end = spans.mean(axis=1), curves.min(axis=0), spans[-1, 1]
    pictures = [still(one, (i + 0.5) / 8 * end) for i in range(8)]
    height, width, _ = pictures[0].shape
    tall = 11 / 8 * min(height / width, 2)
    figure = Figure(figsize=(12, 3.8 + tall), layout="constrained")
    strip, plot = figure.subplots(2, sharex=True, height_ratios=[tall, 3])
    for i, picture in enumerate(pictures):
        strip.imshow(picture, extent=((i + 0.01) / 8 * end, (i + 0.99) / 8 * end, 0, 1), aspect="auto")
    strip.set_axis_off()
    strip.set_title(line["video"].encode(errors="replace").decode(), loc="left", parse_math=False)
    for context, curve in zip(protocol.contexts, curves):
        plot.plot(middles, curve, linewidth=1, alpha=0.5, label=f"{context} frames of context")
    plot.plot(middles, lowest, "k.-" if len(middles) < 60 else "k", label="their minimum")
    plot.axvspan(*spans[lowest.argmax()], color="gold", alpha=0.2, label="peak window")
    unit = "frame" if one.images else "seconds"
    plot.set(xlim=(0, end), xlabel=f"{unit}, at the window's middle", ylabel="surprise")
    plot.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(path, dpi=110)


def still(one: Video, time: float) -> np.ndarray:
    assert isinstance(one.source, Path)
    if one.images:
        return video.image(one.source / one.images[round(time)])
    with video.opened(one.source) as file:
        [(_, frame)] = itertools.islice(video.at_rate(video.decode(file, time), 1, time), 1)
        height, width = video.upright_size(frame)
        return video.rgb(frame, video.VideoReformatter(), (240, max(1, 240 * width // height)))


def leaderboard(out: Path, lines: list[Line]) -> None:
    """IntPhys wants plausibilities in [0, 1]. A linear map of surprise keeps both of its errors."""
    if len(lines) < (whole := 2 * lines[0]["whole"]):
        print(f"This is a part of the test set, {len(lines):,} of {whole:,} videos. Submit all of it.")
    for how, name, best in [(AVG, out.stem, "relative"), (MAX, f"{out.stem}-max", "absolute")]:
        surprise = np.array([scores.summarise(line)[how, LOWEST] for line in lines])
        plausibility = 1 - (surprise - surprise.min()) / (np.ptp(surprise) or 1)
        answer = "".join(f"{line['video']} {p:.15f}\n" for line, p in zip(lines, plausibility))
        with zipfile.ZipFile(path := out.with_name(f"{name}.zip"), "w", zipfile.ZIP_DEFLATED) as file:
            file.writestr("answer.txt", answer)
        print(f"For the leaderboard, from {['Avg', 'Max'][how]} (best for its {best} error): {path}")
