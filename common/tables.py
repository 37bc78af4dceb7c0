"""The results of stats.py and probe.py, as tables for a terminal."""

import os
from collections import defaultdict
from collections.abc import Set
from pathlib import Path
from typing import Any

Result = dict[str, Any]
HEADLINE = "Pair accuracy in % [95% interval]: Avg surprise, minimum over contexts, ties count half"
PAPER = "the paper's protocol: best context on the evaluation data, ties wrong"


def table(header: list[str], rows: list[list[str]]) -> str:
    """The first column is set to the left, and the others, which hold numbers, to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() + "\n"
        for name, *cells in lines
    )


def interval(estimate: Result) -> str:
    bounds = f" [{estimate['low']:.1f}, {estimate['high']:.1f}]" if "low" in estimate else ""
    return f"{estimate['value']:.1f}{bounds}"


def test(result: Result) -> str:
    if "t" not in result:
        return result["note"]
    return f"t({result['df']:.1f}) = {result['t']:.1f}, p = {result['p']:.2g}"


def files(results: dict[str, Result], videos: dict[str, Set[Any]]) -> None:
    """Files that cover the same videos are set side by side. One that stands alone is given in full."""
    alike = defaultdict(list)
    for path in results:
        alike[frozenset(videos[path])].append(path)
    if len(alike) > 1:
        print("The files cover different videos, so their figures cannot all be compared.\n")
    for paths in alike.values():
        if len(paths) == 1:
            in_full(paths[0], results[paths[0]])
        else:
            names = short_names(paths)
            for i in range(0, len(paths), 4):
                side_by_side({names[path]: results[path] for path in paths[i : i + 4]})
    for path, result in results.items():
        if "perturbations" in result:
            tests = result["perturbations"]["tests"].items()
            body = [
                [name, str(one["change"]), f"{one['mean']:.3g}", test(one)] for name, one in tests
            ]
            print(f"{path}: surprise at the change")
            print(table(["", "step", "mean", "paired t-test, one-sided"], body))


def in_full(path: str, result: Result) -> None:
    rows, scores = result["rows"], ("avg", "max")
    print(f"{path}: {result['extent']}\n\nHeadline: {HEADLINE}\nPaper: {PAPER}\n")
    header = ["", "pairs", "headline", "paper", "accuracy, Max", "AUROC, Avg", "AUROC, Max"]
    body = [
        [name, str(row["pairs"]), interval(row["avg"]["accuracy"]), f"{row['paper']:.1f}"]
        + [interval(row["max"]["accuracy"]), *(interval(row[how]["auroc"]) for how in scores)]
        for name, row in rows.items()
    ]
    print(table(header, body))

    contexts = list(map(str, next(iter(rows.values()))["by_context"]))
    body = [[name, *(f"{v:.1f}" for v in row["by_context"].values())] for name, row in rows.items()]
    print(table(["accuracy by frames of context", *contexts], body))
    if body := [
        [name, f"{row['relabelled']:.1f}"] for name, row in rows.items() if "relabelled" in row
    ]:
        print(table(["relabelled: uncut containers, longest context", "accuracy"], body))

    kinds = [(kind, how) for kind in ("relative_surprise", "single_videos") for how in scores]
    header = [f"{kind.replace('_', ' ')}, {how.title()}" for kind, how in kinds]
    body = [[name, *(test(row[how][kind]) for kind, how in kinds)] for name, row in rows.items()]
    print(table(["impossible above possible?", *header], body))


def side_by_side(results: dict[str, Result]) -> None:
    columns = [result["rows"] for result in results.values()]
    body = [
        [name, str(row["pairs"])]
        + [interval(rows[name]["avg"]["accuracy"]) if name in rows else "" for rows in columns]
        for name, row in columns[0].items()
    ]
    if "overall" in columns[0]:
        body.append(
            ["overall, as the paper*", "", *(f"{rows['overall']['paper']:.1f}" for rows in columns)]
        )
    print(f"{next(iter(results.values()))['extent']}\n{HEADLINE}\n")
    print(table(["", "pairs", *results], body) + f"* {PAPER}\n")


def comparison(result: Result, first: str, second: str) -> None:
    print(f"A: {first}\nB: {second}\nOn {result['extent']}.\n{result.get('note', '')}")
    if "paired" in result:
        body = [
            [
                name,
                *(f"{mean:.1f}" for mean in row["means"]),
                interval(row["difference"]),
                f"{row['p']:.2g}",
            ]
            for name, row in result["paired"].items()
        ]
        print(f"Is A above B? A paired bootstrap over scenes.\n{HEADLINE}\n")
        return print(table(["", "A", "B", "A - B", "p"], body))
    for protocol, title in [("headline", "the headline accuracy"), ("paper", PAPER)]:
        body = [
            [name, *(f"{mean:.1f} ({sd:.1f})" for mean, sd in zip(row["means"], row["sds"]))]
            + [test(row) if "t" in row else "", interval(row["g"]) if "g" in row else ""]
            + [row.get("note", "")]
            for name, row in result[protocol].items()
        ]
        print(f"Is A above B, by {title}?\n")
        print(
            table(["", "A, mean (SD)", "B, mean (SD)", "Welch, one-sided", "Hedges' g", ""], body)
        )


def probes(results: dict[str, Result]) -> None:
    columns = [(kind, key) for kind in ("linear", "mlp") for key in ("mse", "r")]
    body = [
        [label, *(f"{row[kind][key]:.3f}" for kind, key in columns)]
        for name, result in results.items()
        for label, row in [(name, result), ("  untrained", result.get("untrained", {}))]
        if "linear" in row
    ]
    print(table(["on held-out episodes", "linear MSE", "linear r", "MLP MSE", "MLP r"], body))
    for name in (name for name, result in results.items() if "note" in result):
        print(f"{name}: {results[name]['note']}")


def short_names(paths: list[str]) -> dict[str, str]:
    """Each path, less the folders that all of them share, and less .jsonl."""
    shared = os.path.commonpath([Path(path).absolute().parent for path in paths])
    return {path: os.path.relpath(path, shared).removesuffix(".jsonl") for path in paths}


def side_name(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


def main_rows(tables: list[Result]) -> list[str]:
    """The rows for a figure: overall and each property, or each group where there are no properties."""
    names = list(dict.fromkeys(name for rows in tables for name in rows))
    ungrouped = [name for name in names if not name.startswith("group ")]
    return ungrouped if any(not name.startswith("overall") for name in ungrouped) else names
