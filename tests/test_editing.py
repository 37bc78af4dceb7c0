"""A change to the code takes effect, and an old result is never shown as a new one."""

import multiprocessing
import re
import shutil
import subprocess
import sys
import textwrap
import threading
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, launch, processes, read_lines
from media import noise, write_images
from test_surprise import write_pairs
from test_train import during_step

import masks
import model
import surprise
from common import checkpoint, files
from common.cli import BadInput, Stopped
from data import testsets

BRIEF = ["--steps", 2, "--batch", 2]

# ---- Edits to a copy of the tree -----------------------------------------------------------------


@pytest.fixture
def tree():
    for folder in ("common", "data", "extras"):
        shutil.copytree(ROOT / folder, folder)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, ".")


def edit(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert text.count(old) == 1, f"{path} has {text.count(old)} of {old!r}"
    Path(path).write_text(text.replace(old, new), encoding="utf-8")


def python(*words):
    words = [sys.executable, "-E", "-B", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True)


def works(*words):
    done = python(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_an_edit_to_eq_s2_changes_the_commands_scores_and_is_never_mixed_with_the_old(tree, tiny):
    score = ["surprise.py", "--data", write_pairs(2), "--out"]
    works(*score, "before.jsonl")
    half = "".join(Path("before.jsonl").read_text().splitlines(keepends=True)[:2])
    Path("half.jsonl").write_text(half)
    edit("surprise.py", "errors.mean(dim=1) for", "errors.topk(4).values.mean(dim=1) for")
    works(*score, "after.jsonl")
    for before, after in zip(read_lines("before.jsonl"), read_lines("after.jsonl"), strict=True):
        assert np.all(np.greater(after["surprise"], before["surprise"]))
    for old in ("before.jsonl", "half.jsonl"):
        done = python(*score, old)
        assert done.returncode and "scored by other code" in done.stderr
        assert "overall" not in done.stdout
    assert Path("half.jsonl").read_text() == half


@pytest.mark.slow
def test_a_finished_run_passes_after_an_edit_to_a_comment_and_not_after_one_to_the_loss(tree):
    works("train.py", *BRIEF)
    edit("model.py", "Each token's loss:", "The loss of each token:")
    edit("masks.py", "# frames in a token", "# frames")
    printed = works("train.py", *BRIEF)
    assert "trained before" in printed and "Trained" not in printed
    edit("model.py", "error.abs().mean", "error.square().mean")
    done = python("train.py", *BRIEF)
    assert done.returncode and "Trained" not in done.stdout
    assert "trained by other code" in done.stderr and "another --out" in done.stderr


@pytest.mark.slow
def test_a_new_field_with_a_default_disowns_no_run_and_no_scores(tree, command):
    """The run is stopped and its scores are finished, under the code as it was."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError):
        during_step(patch, 1, stop)
        command("train.py", *BRIEF, "--micro-batch", 1)
    score = ["surprise.py", "--scenes", 1, "--out", "s.jsonl"]
    command(*score)
    edit("model.py", "    patch: int = 16", "    dropout: float = 0.0\n    patch: int = 16")
    edit("train.py", "    muon: bool = False", "    patience: int = 3\n    muon: bool = False")
    assert "has 4 of them already" in works(*score)
    assert "Trained" in works("train.py", *BRIEF)


def changes_in_the_guide():
    """Each block of differences, with the file that its first line names."""
    guide = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
    blocks = re.findall(r"(?ms)^( *```diff\n.*?)```", guide)
    return [textwrap.dedent(block).removeprefix("```diff\n") for block in blocks]


def apply(change):
    header, *rows = change.splitlines()
    for hunk in "\n".join(rows).split("\n...\n"):
        lines = hunk.splitlines()
        old = "".join(line[1:] + "\n" for line in lines if line[0] != "+")
        new = "".join(line[1:] + "\n" for line in lines if line[0] != "-")
        edit(header.removeprefix("# "), old, new)


TRIAL = """
import sys, surprise, train
sys.argv = ["", "--steps", "3", "--batch", "2", "--out", sys.argv[1], *sys.argv[2:]]
train.main()
sys.argv = ["", "--scenes", "15", "--checkpoint", sys.argv[6]]
surprise.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("change", changes_in_the_guide(), ids=lambda change: change.split()[1])
def test_each_change_and_exercise_of_the_guide_applies_and_takes_effect(tree, command, change):
    command("train.py", "--steps", 3, "--batch", 2, "--out", "before")
    command("surprise.py", "--scenes", 15, "--checkpoint", "before")
    apply(change)
    works("-c", TRIAL, "after", *(["--mask", "past"] if '"past"' in change else []))
    before, after = (read_lines(f"{run}/toy-scenes15.jsonl") for run in ("before", "after"))
    assert [line["surprise"] for line in before] != [line["surprise"] for line in after]


def test_the_guide_has_three_worked_changes_and_seven_exercises():
    assert len(changes_in_the_guide()) == 10


# ---- Which code a result is from -----------------------------------------------------------------


def stop(net):
    raise Stopped


def test_only_what_the_code_does_changes_its_digest():
    def digest(text):
        Path("a.py").write_text(text)
        return files.code_digest("a.py")

    plain = digest("import model\ndef f(x):\n    'Old.'\n    return x * 2\n")
    reworded = (
        'from peekaboo import model\n\n\ndef f(x):  # a note\n    """New."""\n    return (x * 2)'
    )
    assert digest(reworded) == plain != digest("def f(x):\n    'Old.'\n    return x * 3\n")


def test_an_unfinished_run_resumes_under_other_code_and_says_so_for_good(attempt, monkeypatch):
    with monkeypatch.context() as patch:
        during_step(patch, 1, stop)
        assert "stopped at step 1" in attempt("train.py", *BRIEF).failure
    monkeypatch.setattr(files, "code_digest", lambda *paths: "edited")
    said = "other code trained its first steps"
    assert attempt("train.py", *BRIEF).out.count(said) == 2  # as it resumes, and at its end
    assert said in attempt("train.py", *BRIEF).out
    assert said in attempt("surprise.py", "--scenes", 1).out


def test_step_files_of_an_earlier_run_never_join_a_new_runs_curve(command, refusal, monkeypatch):
    command("train.py", "--steps", 4, "--batch", 2, "--keep-every", 3)
    Path("runs/toy/checkpoint.pt").unlink()
    command("train.py", *BRIEF, "--keep-every", 1)
    command("surprise.py", "--scenes", 1, "--checkpoint", *Path("runs/toy").glob("step*.pt"))
    scored = sorted(Path("runs/toy").glob("toy-*.jsonl"))
    assert len(scored) == 3 and "differ in run" in refusal(
        "extras/figures.py", "--emergence", *scored
    )


def test_two_functions_that_agree_at_the_shortest_context_share_no_scores():
    options = dict(data=write_pairs(1), resolution=16, contexts=[2, 4], quiet=True)
    surprise.evaluate(lambda clips, context: clips.mean(dim=(1, 2, 3, 4)) * 2, **options)
    with pytest.raises(BadInput, match="scored by other code"):
        surprise.evaluate(lambda clips, context: clips.mean(dim=(1, 2, 3, 4)) * context, **options)


def test_an_edit_to_the_impossible_videos_alone_is_noticed(monkeypatch):
    options = dict(data=write_images("v", noise(48)), splice=True, scenes=2, quiet=True)
    surprise.evaluate(surprise.copy_surprise, resolution=16, **options)
    splices = testsets.splices

    def edited(*args):
        for video in splices(*args):
            if video.label["video"].endswith("/AB"):
                video.source.reverse()
            yield video

    monkeypatch.setattr(testsets, "splices", edited)
    with pytest.raises(BadInput, match="scored by other code"):
        surprise.evaluate(surprise.copy_surprise, resolution=16, **options)


def test_an_edit_to_avg_is_noticed_too(tiny, command, refusal, monkeypatch):
    usual = ["surprise.py", "--data", write_images("v", noise(20)), "--out", "s.jsonl"]
    command(*usual)
    monkeypatch.setattr(surprise, "avg_and_max", lambda curves: (np.min(curves), np.max(curves)))
    assert "scored by other code" in refusal(*usual)


def test_a_newer_field_changes_no_fingerprint():
    @dataclass(frozen=True)
    class Config(model.Config):
        dropout: float = 0.0

    Config.__qualname__ = "Config"
    net = model.VJEPA(TINY)
    before = checkpoint.fingerprint(net)
    net.config = Config(**vars(TINY))
    assert checkpoint.fingerprint(net) == before


# ---- Errors in the code --------------------------------------------------------------------------


def test_a_kind_of_mask_with_no_branch_trains_nothing(attempt, monkeypatch):
    monkeypatch.setattr(masks, "KINDS", (*masks.KINDS, "mine"))
    failure = attempt("train.py", *BRIEF, "--mask", "mine").failure
    assert "Traceback" in failure and "needs a branch" in failure


def test_a_typo_in_the_model_keeps_its_traceback(tiny, attempt, monkeypatch):
    monkeypatch.setattr(model, "initialise", lambda net, std: net.encodr)
    failure = attempt("surprise.py", "--data", write_images("v", noise(16))).failure
    assert "Traceback" in failure and "encodr" in failure and "new copy" not in failure


@pytest.mark.slow
def test_under_torchrun_an_error_in_the_code_keeps_its_traceback():
    Path("failing.py").write_text(
        "import model, train\n"
        "from common import cli\n"
        "model.VJEPA.distance = lambda net, prediction, target: prediction @ target\n"
        "cli.run(train.main)\n"
    )
    process = launch(Path("failing.py").absolute(), "--device", "cpu", torchrun=processes(2))
    output = process.communicate(timeout=100)[0]
    assert 'failing.py", line 3' in output and "lost another" not in output


# ---- From Python ---------------------------------------------------------------------------------


def test_evaluate_leaves_matplotlibs_settings_as_they_were(tiny):
    before = dict(matplotlib.rcParams.copy())
    surprise.evaluate(model.load(tiny), write_pairs(1))
    assert list(Path("scores.figures").glob("*.png")) and dict(matplotlib.rcParams.copy()) == before


def test_evaluate_takes_numpys_integers_a_lone_context_and_a_dtype_and_can_be_quiet(tiny, capsys):
    numbers = dict(window=8, stride=4, contexts=4, resolution=16, scenes=1, skip=1, step=0)
    given = {name: np.int64(value) for name, value in numbers.items()}
    net, data = model.load(tiny), write_pairs(2)
    lines = surprise.evaluate(net, data, "a.jsonl", dtype=torch.bfloat16, quiet=True, **given)
    assert capsys.readouterr() == ("", "") and not Path("a.figures").exists()
    numbers["contexts"] = [4]
    assert lines == surprise.evaluate(net, data, "b.jsonl", dtype="bfloat16", **numbers)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_evaluate_works_in_a_forked_worker():
    def score(name, seed):
        folder = write_images(name, noise(20, seed))
        surprise.evaluate(surprise.copy_surprise, folder, f"{name}.jsonl", quiet=True)

    score("parent", 1)
    child = multiprocessing.get_context("fork").Process(target=score, args=["child", 2])
    child.start()
    child.join(30)
    child.kill()
    assert len(read_lines("child.jsonl")) == 1


def test_two_threads_cannot_write_one_file():
    options, errors = dict(data=write_images("v", noise(16)), contexts=4, quiet=True), []

    def second():
        with pytest.raises(BadInput, match="another command is writing it") as error:
            surprise.evaluate(surprise.copy_surprise, **options)
        errors.append(error)

    def first(clips, context):
        thread = threading.Thread(target=second)
        thread.start()
        thread.join()
        return surprise.copy_surprise(clips, context)

    surprise.evaluate(first, **options)
    assert len(errors) == 1 == len(read_lines("scores.jsonl"))
