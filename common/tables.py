"""Finished numbers in, tables for a terminal out."""

import textwrap
from typing import Any

from common import matching, scores
from common.matching import Files
from common.scores import Pair

Result = dict[str, Any]
Layout = dict[str, dict[str, str]]  # a row's label, then a column, to a name in scores.subsets

CONDITIONS = ("visible", "occluded")  # the tags that get a column
HOW_TO_READ = (
    "Pair accuracy is the percentage of pairs in which the impossible video is the more "
    "surprising, so chance is 50."
)
ON_CONDITIONS = "A violation happens in plain view (visible) or out of sight (occluded)."
BASELINES = {
    "untrained": "untrained (the network with random weights)",
    "copy": "copy (a repeat of the last context frame)",
}
PAPERS = (
    "The paper's protocol picks the best context on the test videos, which favours any model, "
    "and counts a tie as wrong."
)


def table(header: list[str], rows: list[list[str]]) -> str:
    """The first column is set to the left, and the others, which hold numbers, to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    rule = ["-" * width for width in widths]
    text = ""
    for name, *cells in [header, rule, *rows]:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:])]
        text += "  ".join([name.ljust(widths[0]), *padded]).rstrip() + "\n"
    return text


def paragraph(*sentences: str) -> None:
    text = " ".join(sentence for sentence in sentences if sentence)
    if text:
        print(textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n")


def interval(estimate: Result) -> str:
    return f"{estimate['value']:.1f} [{estimate['low']:.1f}, {estimate['high']:.1f}]"


def test(result: Result) -> str:
    if "t" not in result:
        return result["note"]
    p = f"p = {result['p']:.2g}" if result["p"] > 1e-15 else "p < 1e-15"
    return f"t({round(result['df'], 1):g}) = {result['t']:.1f}, {p}"


# ---- Pair accuracy, by property ------------------------------------------------------------------


def layout(pairs: list[Pair]) -> Layout:
    """A row for each property and then overall; a column for each condition and then "all"."""
    subsets = scores.subsets(pairs)
    names = set()
    for pair in pairs:
        # A group stands in for its properties where it has none, or where they have no rows.
        properties = scores.property_rows(pair) if "overall" in subsets else set()
        names |= properties or {f"group {pair.impossible['group']}"}
    names &= subsets.keys()

    labels = {name: name for name in sorted(names)}
    if "overall" in subsets and len(names) == 1:  # the two rows would be the same
        [name] = names
        labels = {"overall" if name.startswith("group ") else f"overall ({name})": "overall"}
    elif "overall" in subsets:
        labels["overall"] = "overall"

    rows = {}
    for label, name in labels.items():
        cells = {tag: f"{name}, {tag}" for tag in CONDITIONS if f"{name}, {tag}" in subsets}
        # Side by side, means over different groups would look like an effect of occlusion.
        if any(len(subsets[cell]) != len(subsets[name]) for cell in cells.values()):
            cells = {}
        rows[label] = cells | {"all": name}
    return rows


def conditions(rows: Layout) -> list[str]:
    return [tag for tag in CONDITIONS if any(tag in cells for cells in rows.values())]


def percentages(cells: dict[str, str], columns: list[str], accuracy: dict[str, float]) -> list[str]:
    return [f"{accuracy[cells[column]]:.1f}" if column in cells else "" for column in columns]


def on_overall(pairs: list[Pair]) -> str:
    groups = len({pair.impossible["group"] for pair in pairs})
    if groups == 1 or scores.shares_untouched(pairs):
        return ""
    by_property = all(
        pair.impossible.get("properties") == [pair.impossible["group"]] for pair in pairs
    )
    return f"Overall is the mean of the {groups} {'properties' if by_property else 'groups'}."


def accuracies(pairs: list[Pair], accuracy: dict[str, float]) -> None:
    """One model in short. `accuracy` has a percentage for each name in scores.subsets(pairs)."""
    rows = layout(pairs)
    columns = [*conditions(rows), "all"]
    body = [[label, *percentages(cells, columns, accuracy)] for label, cells in rows.items()]
    print(f"Pair accuracy on {scores.extent(pairs)}\n")
    print(table(["", *columns], body))
    paragraph(HOW_TO_READ, ON_CONDITIONS if conditions(rows) else "", on_overall(pairs))


def values(result: Result) -> dict[str, float]:
    return {name: row["avg"]["accuracy"]["value"] for name, row in result["rows"].items()}


def files(every: Files, results: dict[str, Result]) -> None:
    """Files that cover the same videos stand side by side. One that is alone is given in full."""
    sets = matching.by_videos(every)
    if len(sets) > 1:
        paragraph("The files cover different videos, so their figures cannot all be compared.")
    for alike in sets:
        if len(alike) == 1:
            [(path, pairs)] = alike.items()
            in_full(path, pairs, results[path])
        else:
            side_by_side(alike, results)
    for path, result in results.items():
        if "perturbations" in result:
            perturbations(path, result["perturbations"])


def in_full(path: str, pairs: list[Pair], result: Result) -> None:
    """What a paper would report of one model."""
    rows = layout(pairs)
    columns = conditions(rows)
    body = []
    for label, cells in rows.items():
        row = result["rows"][cells["all"]]
        body.append(
            [
                label,
                str(row["pairs"]),
                *percentages(cells, columns, values(result)),
                interval(row["avg"]["accuracy"]),
                f"{row['paper']:.1f}",
                f"{row['max']['auroc']['value']:.1f}",
            ]
        )
    print(f"{path}: {result['extent']}\n")
    header = ["pair accuracy", "pairs", *columns, "all [95% interval]", "paper's protocol", "AUROC"]
    print(table(header, body))
    paragraph(
        HOW_TO_READ,
        ON_CONDITIONS if columns else "",
        on_overall(pairs),
        PAPERS,
        "AUROC tells single videos apart by their Max surprise.",
    )

    # The benchmark's own subsets, such as IntPhys 2's difficulties and InfLevel's uncut containers.
    tags = {tag for pair in pairs for tag in pair.impossible.get("tags", [])} - set(CONDITIONS)
    body = []
    for tag in sorted(tags):
        row = result["rows"].get(f"overall, {tag}")
        if row:
            body.append([tag, str(row["pairs"]), interval(row["avg"]["accuracy"])])
        if row and "relabelled" in row:
            body.append(["uncut, longest context", str(row["pairs"]), f"{row['relabelled']:.1f}"])
    if body:
        print(table(["by tag", "pairs", "all [95% interval]"], body))

    if "overall" in result["rows"]:
        avg = result["rows"]["overall"]["avg"]
        print("Is Avg surprise higher for the impossible video? One-sided t-tests, overall:")
        print(f"  by scene: {test(avg['by_scene']['relative_surprise'])}")
        print(f"  by pair, as in the paper: {test(avg['relative_surprise'])}\n")


def side_by_side(alike: Files, results: dict[str, Result]) -> None:
    """Several models on the same videos: each property, and then each model's overall figure."""
    models = {name: results[path] for path, name in matching.names(alike).items()}
    pairs = next(iter(alike.values()))
    # Where two files label the same videos differently, only the rows that both have are shown.
    known = set.intersection(*(set(result["rows"]) for result in models.values()))
    whole = layout(pairs)
    rows = {label: cells for label, cells in whole.items() if known >= set(cells.values())}
    properties = {label: cells for label, cells in rows.items() if cells != {"all": "overall"}}

    print(f"Pair accuracy on {scores.extent(pairs)}\n")
    names = list(models) if properties else []
    for start in range(0, len(names), 4):  # four models fit a terminal
        print(blocks(properties, {name: values(models[name]) for name in names[start : start + 4]}))
    if "overall" in known:
        body = []
        for name, result in models.items():
            row = result["rows"]["overall"]
            body.append([name, interval(row["avg"]["accuracy"]), f"{row['paper']:.1f}"])
        label = list(whole)[-1]
        print(table(["", f"{label} [95% interval]", "paper's protocol"], body))

    present = {other[0].impossible.get("model") for other in alike.values()}
    baselines = " and ".join(words for name, words in BASELINES.items() if name in present)
    paragraph(
        HOW_TO_READ,
        ON_CONDITIONS if conditions(rows) else "",
        f"To show learning, a model must beat {baselines}." if baselines else "",
    )
    if "overall" in known:
        paragraph(on_overall(pairs), PAPERS)
    paragraph(matching.settings_note(alike))


def blocks(rows: Layout, models: dict[str, dict[str, float]]) -> str:
    """A table with a block of columns for each model, under its name."""
    columns = conditions(rows)
    if any(set(cells) == {"all"} for cells in rows.values()):
        columns.append("all")
    lines = ["", *table([""], [[label] for label in rows]).splitlines()]
    for name, accuracy in models.items():
        body = [["", *percentages(cells, columns, accuracy)] for cells in rows.values()]
        block = [f"  {name}", *table(["", *columns], body).splitlines()]
        width = max(map(len, lines)) + 2
        lines = [left.ljust(width) + right for left, right in zip(lines, block)]
    return "".join(line.rstrip() + "\n" for line in lines)


def perturbations(path: str, result: Result) -> None:
    body = []
    for name, found in result["tests"].items():
        body.append([name, str(found["change"]), f"{found['mean']:.3g}", test(found)])
    print(f"{path}: surprise at the change\n")
    print(table(["", "step", "mean", "paired t-test, one-sided"], body))


# ---- Comparisons ---------------------------------------------------------------------------------


def side_name(paths: list[str]) -> str:
    if len(paths) == 1:
        return paths[0]
    return f"{paths[0]} and {len(paths) - 1} more"


def comparison(result: Result, every: Files, first: list[str], second: list[str]) -> None:
    rows = layout(every[first[0]])
    print(f"A: {side_name(first)}\nB: {side_name(second)}\nOn {result['extent']}.\n")
    paragraph(result.get("note", ""))
    if "paired" in result:
        two_networks(result["paired"], rows)
    else:
        print("Is A above B in pair accuracy?\n")
        two_recipes(result["headline"], rows)
        print("Is A above B by the paper's protocol?\n")
        two_recipes(result["paper"], rows)
        paragraph(HOW_TO_READ, PAPERS, "No p is corrected for multiple tests.")


def two_networks(results: dict[str, Result], rows: Layout) -> None:
    body = []
    for label, cells in rows.items():
        row = results.get(cells["all"])
        if row:
            means = [f"{mean:.1f}" for mean in row["means"]]
            body.append([label, *means, interval(row["difference"]), f"{row['p']:.2g}"])
    print("Is A above B in pair accuracy?\n")
    print(table(["", "A", "B", "A - B [95% interval]", "p"], body))
    paragraph(HOW_TO_READ, "Each p is from a one-sided permutation test over scenes.")


def two_recipes(results: dict[str, Result], rows: Layout) -> None:
    body = []
    notes: dict[str, list[str]] = {}
    for label, cells in rows.items():
        row = results.get(cells["all"])
        if row:
            means = [f"{mean:.1f} ({sd:.1f})" for mean, sd in zip(row["means"], row["sds"])]
            welch = test(row) if "t" in row else ""
            body.append([label, *means, welch, interval(row["g"]) if "g" in row else ""])
        if row and "note" in row:
            notes.setdefault(row["note"], []).append(label)
    print(table(["", "A, mean (SD)", "B, mean (SD)", "Welch, one-sided", "Hedges' g"], body))
    for note, labels in notes.items():
        where = "Every row" if len(labels) == len(body) else ", ".join(labels)
        paragraph(f"{where}: {note}.")


# ---- Probes --------------------------------------------------------------------------------------


def probes(results: dict[str, Result]) -> None:
    body = []
    for name, result in results.items():
        for label, row in [(name, result), ("  untrained", result.get("untrained", {}))]:
            if "linear" in row:
                linear, mlp = row["linear"], row["mlp"]
                numbers = [linear["mse"], linear["r"], mlp["mse"], mlp["r"]]
                body.append([label, *(f"{number:.3f}" for number in numbers)])
    print(table(["on held-out episodes", "linear MSE", "linear r", "MLP MSE", "MLP r"], body))
    for name, result in results.items():
        if "note" in result:
            print(f"{name}: {result['note']}")
