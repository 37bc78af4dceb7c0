"""Finished numbers in, tables for a terminal out."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from common import scores
from common.scores import Files, Line, Pair

Result = dict[str, Any]

CONDITIONS = ("visible", "occluded")  # the tags that get a column
HOW_TO_READ = (
    "Pair accuracy is the percentage of pairs in which the impossible video is the more "
    "surprising, so chance is 50. Overall, every group of videos weighs the same. "
)


def table(header: list[str], rows: list[list[str]]) -> str:
    """The first column is set to the left, and the others to the right. Headings may have lines."""
    heading = list(zip(*(cell.split("\n") for cell in header)))
    widths = [max(map(len, column)) for column in zip(*heading, *rows)]
    rule = ["-" * width for width in widths]
    text = ""
    for name, *cells in [*heading, rule, *rows]:
        padded = map(str.rjust, cells, widths[1:])
        text += "  ".join([name.ljust(widths[0]), *padded]).rstrip() + "\n"
    return text


def paragraph(text: str) -> None:
    print(textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n")


def interval(estimate: Result) -> str:
    return "{value:.1f} [{low:.1f}, {high:.1f}]".format_map(estimate)


def test(result: Result) -> str:
    """A t-test, with its note if it is not the usual one."""
    if "t" not in result:
        return result["note"]
    text = f"t({round(result['df'], 1):g}) = {result['t']:.1f}, p = {result['p']:.2g}"
    return f"{text} ({result['note']})" if "note" in result else text


# ---- Pair accuracy, by property ------------------------------------------------------------------


def layout(pairs: list[Pair]) -> dict[str, dict[str, str]]:
    """By property and then overall, and by condition and then "all": a name in scores.subsets."""
    subsets = scores.subsets(pairs)
    names: set[str] = set()
    for _, video in pairs:
        # A group stands in for its properties where it has none, or where they have no rows.
        properties = subsets.keys() & video.get("properties", [])
        names |= properties or {f"group {video['group']}"}

    rows = {}
    for name in [*sorted(names), *subsets.keys() & {"overall"}]:
        cells = {tag: f"{name}, {tag}" for tag in CONDITIONS if f"{name}, {tag}" in subsets}
        # Side by side, means over different groups would look like an effect of occlusion.
        if any(len(subsets[cell]) != len(subsets[name]) for cell in cells.values()):
            cells = {}
        rows[name] = cells | {"all": name}
    return rows


def by_property(pairs: list[Pair], models: dict[str, dict[str, float]]) -> None:
    """A block of columns for each model, which has a percentage for each of scores.subsets."""
    rows = layout(pairs)
    if len(models) > 1:  # to fit a terminal, "overall" is left to the next table
        rows.pop("overall", None)
    columns = [tag for tag in CONDITIONS if any(tag in row for row in rows.values())]
    if len(models) == 1 or any(len(row) == 1 for row in rows.values()):
        columns.append("all")
    header = ["\n"]
    body = [[name] for name in rows]
    for model, accuracy in models.items():
        for column in columns:
            header.append(f"{model if column == columns[0] else ''}\n{column}")
            for cells, row in zip(body, rows.values()):
                cells.append(f"{accuracy[row[column]]:.1f}" if row.get(column) in accuracy else "")
    print(f"Pair accuracy on {scores.extent(pairs)}\n")
    print(table(header, body))


def own_pairs(pairs: Iterable[Sequence[Line]], verdicts: Iterable[str]) -> None:
    rows = []
    for pair, verdict in zip(pairs, verdicts):
        averages = [f"{line['avg']:.4f}" for line in pair]
        cuts = [f"{line['video']} lost {line['cut']} frames" for line in pair if "cut" in line]
        rows.append([pair[0]["pair"], *averages, verdict, "".join(cuts)])
    print(table(["pair", "Avg, possible", "Avg, impossible", "verdict", ""], rows))


def lone_videos(lines: list[Line]) -> None:
    rows = []
    for line in lines:
        begin, end = line["spans"][np.min(line["surprise"], axis=0).argmax()]
        peak = f"{begin:.1f} to {end:.1f} s" if type(end) is float else f"frames {begin} to {end}"
        rows.append([line["video"], f"{line['avg']:.4f}", f"{line['max']:.4f}", peak])
    print(table(["video", "Avg", "Max", "peak window"], rows))
    print(
        "Surprise measures how hard a video is to predict, and cannot rank different videos; "
        "to test a model on this footage, add --splice."
    )


def accuracies(pairs: list[Pair], accuracy: dict[str, float]) -> None:
    """One model in short."""
    by_property(pairs, {"": accuracy})
    paragraph(HOW_TO_READ)


def stats(files: Files) -> None:
    """Files stand side by side if they all cover the same videos."""
    if {len(file.pairs) for file in files} == {len(scores.shared(files))}:
        report(files)
    else:
        paragraph("The files cover different videos, and cannot be compared as they are.")
        for file in files:
            report([file])
    paragraph(
        HOW_TO_READ + "The paper's protocol picks the best context on the test videos, which "
        "favours any model. AUROC tells single videos apart by their Max surprise."
    )


def report(files: Files) -> None:
    """What a paper would report: each property, and then the main figures with their intervals."""
    first = files[0]
    for start in range(0, len(files), 4):  # four models fit a terminal
        models = {}
        for file in files[start : start + 4]:
            models[file.name] = {row: file.accuracy(row)["value"] for row in file.rows}
        by_property(first.pairs, models)

    rows = {file.name: file.rows["overall"] for file in files if "overall" in file.rows}
    if len(files) == 1:  # there is room for each property, and for the benchmark's own tags
        tags = [name for name in first.rows if name.startswith("overall, ")]
        rows = {name: first.rows[name] for name in [*layout(first.pairs), *tags]}
    body = []
    for name, row in rows.items():
        others = [f"{row['paper']:.1f}", f"{row['max']['auroc']['value']:.1f}"]
        body.append([name, str(row["pairs"]), interval(row["avg"]["accuracy"]), *others])
    if body:
        print(table(["", "pairs", "accuracy [95% interval]", "paper's protocol", "AUROC"], body))

    if "overall" in rows:
        avg = rows["overall"]["avg"]
        print("Is Avg surprise higher for the impossible video? One-sided t-tests, overall:")
        print(f"  by scene: {test(avg['by_scene']['relative_surprise'])}")
        print(f"  by pair, as in the paper: {test(avg['relative_surprise'])}\n")
    settings(files)


def settings(files: Files, *may_differ: str) -> None:
    if found := scores.unlike(files, *scores.NETWORK, "baseline", *may_differ):
        paragraph(f"The files were scored with different settings: {found}.")


def perturbations(results: Result) -> None:
    for path, result in results.items():
        body = []
        for name, found in result["tests"].items():
            body.append([name, str(found["change"]), f"{found['mean']:.3g}", test(found)])
        print(table([path, "step of the change", "mean", "paired t-test, one-sided"], body))


# ---- Comparisons ---------------------------------------------------------------------------------


def comparison(result: Result, files: Files) -> None:
    print(f"A: {files[0].name}\nB: {files[-1].name}\nOn {result['extent']}.\n")
    names = layout(files[0].pairs)
    if "paired" in result:
        body = []
        for name in names:
            row = result["paired"][name]
            means = map("{:.1f}".format, row["means"])
            body.append([name, *means, interval(row["difference"]), f"{row['p']:.2g}"])
        print(table(["pair accuracy", "A", "B", "A - B [95% interval]", "p, by permutation"], body))
        paragraph(
            "One file against one compares two networks, not two recipes: another seed of either "
            "may do better or worse. To compare recipes, give several seeds on each side."
        )
    else:
        for key, title in [("headline", "pair accuracy"), ("paper", "paper's protocol")]:
            body = []
            for name in names:
                row = result[key][name]
                means = map("{:.1f} ({:.1f})".format, row["means"], row["sds"])
                body.append([name, *means, interval(row["g"]) if "g" in row else "", test(row)])
            print(table([title, "A, mean (SD)", "B, mean (SD)", "Hedges' g", "Welch's test"], body))
    settings(files)
    paragraph(HOW_TO_READ + "Each p asks if A is above B, and is not corrected for multiple tests.")


# ---- Probes --------------------------------------------------------------------------------------


def probes(results: Result) -> None:
    body = []
    for name, result in results.items():
        if "note" in result:
            print(f"{name}: {result['note']}")
        for label, row in [(name, result), ("  untrained", result.get("untrained", {}))]:
            if "linear" in row:
                cells = [label]
                for fit in (row["linear"], row["mlp"]):
                    cells += [f"{fit['mse']:.3f}", f"{fit['r']:.3f}"]
                remark = "(the MLP never beat linear)" if row["mlp"]["linear_only"] else ""
                body.append([*cells, remark])
    print(table(["on held-out episodes", "linear MSE", "linear r", "MLP MSE", "MLP r", ""], body))
