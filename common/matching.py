"""Which scores files may stand together. A name is not the thing, so this goes by their lines."""

import os
from pathlib import Path
from typing import Any

from common.cli import BadInput
from common.scores import BASELINES, Pair, differences

Files = dict[str, list[Pair]]  # by path


def shared(files: Files) -> set[str]:
    """The names of the pairs that every file has, with no two checksums in disagreement."""
    by_name = [{pair.impossible["pair"]: pair for pair in pairs} for pairs in files.values()]
    everywhere = set(by_name[0]).intersection(*by_name)
    return {name for name in everywhere if same_videos([pairs[name] for pairs in by_name])}


def same_videos(versions: list[Pair]) -> bool:
    """Is this one pair, as several files have it? A line with no checksum is taken at its word."""
    if len({pair.impossible["video"] for pair in versions}) > 1:
        return False
    for lines in zip(*versions):
        checksums = {str(line["checksum"]) for line in lines if line.get("checksum")}
        if len(checksums) > 1:
            return False
    return True


def on_shared_pairs(files: Files) -> tuple[Files, str]:
    """The files cut down to the pairs that all have, in one order, and a note if any were cut."""
    names = shared(files)
    if not names:
        raise BadInput(
            f"{', '.join(files)}: cover different videos, with no pair in common (going by names "
            "and checksums); score the same videos with each model"
        )
    kept = {}
    for path, pairs in files.items():
        kept[path] = [pair for pair in pairs if pair.impossible["pair"] in names]
    every = {pair.impossible["pair"] for pairs in files.values() for pair in pairs}
    if names == every:
        return kept, ""
    return kept, (
        f"The files cover different videos: only {len(names):,} of their {len(every):,} pairs "
        "are the same in all of them, and only those are used."
    )


def by_videos(files: Files) -> list[Files]:
    """The files in sets, each of which covers exactly the same videos."""
    sets: list[Files] = []
    for path, pairs in files.items():
        for others in sets:
            size = len(next(iter(others.values())))
            if size == len(pairs) == len(shared(others | {path: pairs})):
                others[path] = pairs
                break
        else:
            sets.append({path: pairs})
    return sets


def protocol(pairs: list[Pair], *ignored: str) -> dict[str, Any]:
    """How a file was scored, whichever weights did it."""
    line = pairs[0].impossible
    settings = (line.get("settings") or {}) | {"contexts": line["contexts"]}
    return {key: value for key, value in settings.items() if key not in ("weights", *ignored)}


def settings_note(files: Files, *ignored: str) -> str:
    """A sentence for each way in which a file was scored differently from an earlier one."""
    sentences: dict[str, str] = {}
    paths = list(files)
    protocols = {path: protocol(files[path], "seed", *ignored) for path in paths}
    for i, path in enumerate(paths):
        for earlier in paths[:i]:
            changes = ", ".join(differences(protocols[earlier], protocols[path]))
            if changes:
                sentence = f"{earlier} and {path} were scored with different settings: {changes}."
                sentences.setdefault(changes, sentence)
                break
    return " ".join(sentences.values())


def check_seeds(files: Files) -> None:
    """Refuse files that are given as independent runs of one recipe, and cannot be."""
    paths = list(files)
    for i, path in enumerate(paths):
        for earlier in paths[:i]:
            cause = why_not_seeds(files[earlier], files[path])
            if cause:
                raise BadInput(
                    f"{earlier} and {path}: are given as seeds of one model, but {cause}; "
                    "leave one out"
                )


def why_not_seeds(first: list[Pair], second: list[Pair]) -> str | None:
    a, b = first[0].impossible, second[0].impossible
    models = {a.get("model"), b.get("model")}
    baselines = [name for name in BASELINES if name in models]
    if baselines and len(models) > 1 and None not in models:
        return f"only one of them is the {baselines[0]} baseline"

    changes = differences(protocol(first, "dtype", "seed"), protocol(second, "dtype", "seed"))
    if changes:
        return f"they were scored with different {', '.join(changes)}"

    settings = [line.get("settings") or {} for line in (a, b)]
    networks = [(each.get("weights"), each.get("seed")) for each in settings]
    if settings[0].get("weights") and networks[0] == networks[1]:
        return "they come from the same weights"

    steps = {a.get("step"), b.get("step")}
    if len(models) == 1 and not baselines and len(steps - {None}) > 1:
        return "they are two steps of one run"
    return None


def names(files: Files) -> dict[str, str]:
    """What to call each file: its model, or its path where that would not tell it from another."""
    models = [pairs[0].impossible.get("model") for pairs in files.values()]
    folder = os.path.commonpath([Path(path).absolute().parent for path in files])
    short = [os.path.relpath(path, folder).removesuffix(".jsonl") for path in files]
    chosen = []
    for model, path in zip(models, short):
        chosen.append(model if model and models.count(model) == 1 else path)
    if len(set(chosen)) < len(chosen):  # one file's model is another's path
        chosen = list(files)
    return dict(zip(files, chosen))
