"""Measure surprise: how wrong a model is about what comes next. Videos in, scores out.

    python surprise.py                          # the toy model, on the toy test
    python surprise.py --data intphys           # or intphys-test, grasp, inflevel, intphys2
    python surprise.py --data a.mp4 frames/     # your own: files, folders, lists, episodes
    python surprise.py --data pairs/            # your own pairs: [GROUP/]{possible,impossible}/NAME
    python surprise.py --data a.mp4 --splice    # a test that is made from any footage

This is the violation-of-expectation method. Infants look longer at an event that breaks a law of
physics than at a like one that does not. A model's prediction error plays the part of that look.

Stop it whenever you like: the same command resumes. Under torchrun the processes share the scenes.
"""

import argparse
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import masks
import model
from common import checkpoint, cli, devices, files, plots, score_writer, scores, tables
from common.cli import BadInput
from common.scores import Line
from data import benchmarks, testsets
from data.testsets import Protocol, TestSet, Video

# --------------------------------------------------------------------------------------------------
# Surprise, as the paper defines it


def surprise(net: model.VJEPA, clips: Tensor, contexts: Sequence[int]) -> Tensor:
    """Eq. S2 for each length of context and each of (B, T, H, W, 3) clips: (contexts, B).

    It is the training loss, with a mask that hides the future. It needs no labels or fine-tuning.
    """
    return torch.stack([errors.mean(dim=1) for errors in token_errors(net, clips, contexts)])


@torch.no_grad()
def token_errors(net: model.VJEPA, clips: Tensor, contexts: Sequence[int]) -> list[Tensor]:
    """For each context: see that many frames, predict the rest, and give the (B, M) errors."""
    clips = clips.to(net.device)
    shared = shared_frames(clips)
    grid = net.config.grid(frames=clips.shape[1], resolution=clips.shape[2])
    patches, positions = model.tokenise(clips, net.config)
    targets = net.targets(patches, positions)  # from the whole clip, so all contexts share them
    errors = []
    for context in contexts:
        future = masks.future(grid, context).to(net.device)
        # The videos of a pair begin alike, and the same past has the same prediction.
        is_new = shared < context
        # Block masks train two mask tokens. As in the paper's code we use the short-range one.
        predictions = net.predict(patches[is_new], positions, future, mask_index=0)
        prediction = predictions[is_new.cumsum(dim=0) - 1]  # (B, M, D)
        errors.append(net.distance(prediction, model.take(targets, future.target)))
    return errors


def shared_frames(clips: Tensor) -> Tensor:
    """For how many frames each clip begins exactly as the one before it does: (B,)."""
    same = (clips[1:] == clips[:-1]).flatten(2).all(dim=2)  # (B - 1, T)
    return F.pad(same.cumprod(dim=1).sum(dim=1), (1, 0)).cpu()


def avg_and_max(curves: Any) -> tuple[float, float]:
    """From a video's (contexts, windows) surprise to its AvgSurprise and MaxSurprise.

    Avg is best for telling the two videos of a pair apart, and Max for judging a video alone.
    """
    # Events need memories of different lengths, so each window gets the context that explains it
    # best. We do this on every test. The paper does it on IntPhys, and elsewhere picks one context
    # for each property, a figure that stats.py gives too.
    curve = np.asarray(curves, dtype=float).min(axis=0)
    return float(curve.mean()), float(curve.max())  # Eq. S3


def pair_accuracy(possible: np.ndarray, impossible: np.ndarray) -> float:
    """The percentage of pairs in which the impossible video is the more surprising."""
    right = impossible > possible
    tied = impossible == possible  # a tie counts half, so that a model that knows nothing gets 50
    return 100 * float(np.mean(right + 0.5 * tied))


# --------------------------------------------------------------------------------------------------
# A score above 50 need not mean physics: a test may have a shortcut. Three baselines look for one.


def untrained(config: model.Config, seed: int) -> model.VJEPA:
    """The paper's baseline: the same architecture, with weights that have learned nothing."""
    torch.manual_seed(seed)
    return model.VJEPA(config)


def copy_surprise(clips: Tensor, context: int) -> Tensor:
    """No model: expect the last context frame to stay, and compare the pixels."""
    last_frame = clips[:, context - 1 : context].float()
    future = clips[:, context:].float()
    return (future - last_frame).abs_().flatten(1).mean(dim=1) / 255


class CopyLatents(nn.Module):
    """In place of the predictor: expect the context's last representation to stay."""

    def forward(self, context: Tensor, positions: Tensor, targets: Tensor, _: int) -> Tensor:
        times = positions[0, :, 0]
        last = context[:, times == times[-1]].float()  # (B, rows * columns, D)
        last = F.layer_norm(last, last.shape[-1:])  # as the targets are
        return last.repeat(1, targets.shape[1] // last.shape[1], 1)


# --------------------------------------------------------------------------------------------------
# The sliding window

SHORT = (2, 4, 6, 8, 10)
PROTOCOLS = {
    # Table S3: every `skip`-th frame is kept, and a window of those moves on by 2.
    "intphys": Protocol(skip=2, window=16, contexts=SHORT),
    "grasp": Protocol(skip=10, window=16, contexts=SHORT),
    "inflevel": Protocol(skip=5, window=32, contexts=(4, 8, 12, 16, 20)),
    # The paper has none of these.
    "intphys2": Protocol(skip=10, window=16, contexts=(4, 6, 8, 10, 12, 14)),
    "toy": Protocol(skip=1, window=16, contexts=(4, 8)),
    "episodes": Protocol(skip=1, window=8, contexts=(6,)),  # so that the curve has every step
    "own": Protocol(skip=None, window=16, contexts=SHORT, last_window=True),  # at the model's rate
}


def choose_protocol(kind: str, config: model.Config, **flags: Any) -> Protocol:
    """The protocol of a kind of test, at the model's size and rate, as the flags change it."""
    usual = PROTOCOLS[kind.partition("-")[0]]  # intphys-test is scored as intphys is
    usual = replace(usual, resolution=config.resolution, fps=config.fps)
    return usual.changed(flags, config.patch)


class Window(NamedTuple):
    start: int  # its first frame, counted in kept frames
    times: tuple[float, ...]
    frames: tuple[np.ndarray, ...]
    digests: tuple[bytes, ...]  # a hash of each frame, by which equal windows are known


def sliding_windows(video: Video, protocol: Protocol) -> Iterator[Window]:
    """Each window as soon as its last frame is decoded, so that no video is ever held whole."""
    # Each of these forgets its oldest entry when a new one comes.
    times: deque[float] = deque(maxlen=protocol.window)
    frames: deque[np.ndarray] = deque(maxlen=protocol.window)
    digests: deque[bytes] = deque(maxlen=protocol.window)
    start = -protocol.window
    for time, frame in video.frames(protocol):
        times.append(time)
        frames.append(frame)
        digests.append(hashlib.sha256(frame.tobytes()).digest()[:12])
        start += 1
        window = Window(start, tuple(times), tuple(frames), tuple(digests))
        if start >= 0 and start % protocol.stride == 0:
            yield window
    # Your own videos get one more window, so that the stride cannot step over their end.
    if protocol.last_window and start % protocol.stride != 0:
        yield window


def window_at(video: Video, protocol: Protocol, number: int = 0) -> Window:
    """That window of a video, or its last."""
    for index, window in enumerate(sliding_windows(video, protocol)):
        if index == number:
            return window
    return window  # the last


def clips_of(windows: Sequence[Window], device: torch.device) -> Tensor:
    """(B, T, H, W, 3). Windows overlap, so each frame is sent to the device only once."""
    sent = {}
    frames = []
    for window in windows:
        for digest, frame in zip(window.digests, window.frames):
            if digest not in sent:
                sent[digest] = torch.from_numpy(frame).to(device)
            frames.append(sent[digest])
    return torch.stack(frames).unflatten(0, (len(windows), -1))


# --------------------------------------------------------------------------------------------------
# From videos to their curves

Scorer = model.VJEPA | Callable[[Tensor, int], Any]  # a model, or a function like `copy_surprise`


@dataclass
class Trail:
    """What is kept of a video as it is read."""

    windows: list[Window] = field(default_factory=list)  # without their frames
    error: BadInput | None = None


def score_videos(
    scorer: Scorer,
    videos: Sequence[Video],
    protocol: Protocol,
    device: torch.device,
    show: Callable[[str], None] = lambda text: None,
) -> list[Line | BadInput]:
    """Each video's curves, or why it has none. A window that occurs twice is measured once."""
    trails = {video: Trail() for video in videos}
    surprise_of = {}
    # A thread decodes the next batch while this one is measured.
    for batch in devices.prefetch(batches(trails, protocol, device)):
        show(f"window at frame {batch[0].start}")
        batch.sort(key=lambda window: window.digests)  # equal pasts become neighbours
        errors = measure(scorer, batch, protocol, device)
        for window, by_context in zip(batch, errors.T.tolist()):
            surprise_of[window.digests] = by_context

    lines: list[Line | BadInput] = []
    for trail in trails.values():
        if trail.error:
            lines.append(trail.error)
            continue
        by_window = [surprise_of[window.digests] for window in trail.windows]
        line = {
            "contexts": list(protocol.contexts),
            "starts": [window.start for window in trail.windows],
            "spans": [[round(one.times[0], 3), round(one.times[-1], 3)] for one in trail.windows],
            "surprise": np.transpose(by_window).tolist(),  # (contexts, windows)
        }
        lines.append(summarised(line))
    return lines


def summarised(line: Line) -> Line:
    average, highest = avg_and_max(line["surprise"])
    return line | {"avg": average, "max": highest}


def batches(
    trails: dict[Video, Trail], protocol: Protocol, device: torch.device
) -> Iterator[list[Window]]:
    """The distinct windows of these videos. Every window, new or not, joins its video's trail."""
    batch = []
    known = set()
    for _, scene in itertools.groupby(trails, key=lambda video: video.scene):
        # The videos of a scene move on together, so that their equal pasts meet in one batch.
        streams = [recorded(video, protocol, trails[video]) for video in scene]
        for moment in itertools.zip_longest(*streams):
            for window in moment:
                if window and window.digests not in known:
                    known.add(window.digests)
                    batch.append(window)
            if len(batch) >= batch_size(protocol, device):
                yield batch
                batch = []
    if batch:
        yield batch


def recorded(video: Video, protocol: Protocol, trail: Trail) -> Iterator[Window]:
    try:
        for window in sliding_windows(video, protocol):
            trail.windows.append(window._replace(frames=()))
            yield window
    except BadInput as error:  # a broken video does not stop the others
        trail.error = error


def batch_size(protocol: Protocol, device: torch.device) -> int:
    """Enough windows to keep the device busy."""
    tokens = protocol.window // masks.TUBELET * max(protocol.resolution // 16, 3) ** 2
    return max(1, (32_768 if device.type == "cuda" else 2048) // tokens)


@torch.no_grad()
def measure(
    scorer: Scorer, windows: list[Window], protocol: Protocol, device: torch.device
) -> Tensor:
    """The (contexts, B) surprise of a V-JEPA, or of a model of which we know only its function."""
    if isinstance(scorer, model.VJEPA):
        with devices.fastest_products(device):
            return surprise(scorer, clips_of(windows, device), protocol.contexts)

    # A function shares no pasts, so it gains nothing from a whole scene at once.
    errors = torch.empty(len(protocol.contexts), len(windows), dtype=torch.float64)
    size = batch_size(protocol, device)
    for first in range(0, len(windows), size):
        clips = clips_of(windows[first : first + size], device)
        for row, context in enumerate(protocol.contexts):
            given = clips.to(torch.float32, copy=scorer is not copy_surprise)  # it may change them
            found = torch.as_tensor(scorer(given, context))
            if found.shape != (len(clips),):
                raise BadInput(
                    f"the function must give one number for each clip, not {found.shape}"
                )
            errors[row, first : first + size] = found
    return errors


def video_surprise(net: model.VJEPA, video: Any, **flags: Any) -> Tensor:
    """The surprise of each window of one video: (contexts, windows).

    `video` is a path, or uint8 frames of shape (T, H, W, 3). `flags` are the command's.
    """
    protocol = choose_protocol("own", net.config, **flags)
    [line] = score_videos(net, [testsets.one_video(video)], protocol, net.device)
    if isinstance(line, BadInput):
        raise line
    return torch.tensor(line["surprise"])


def surprise_map(net: model.VJEPA, frames: Any, context: int, **flags: Any) -> Tensor:
    """When and where one window surprises: the errors of its future, as (time, rows, columns)."""
    protocol = choose_protocol("own", net.config, window=len(frames), contexts=context, **flags)
    return error_map(net, window_at(testsets.one_video(frames), protocol), context)


def error_map(net: model.VJEPA, window: Window, context: int) -> Tensor:
    [errors] = token_errors(net, clips_of([window], net.device), [context])
    side = len(window.frames[0]) // net.config.patch
    return errors.view(-1, side, side).cpu()


# --------------------------------------------------------------------------------------------------
# A whole test, from the videos to the scores file


def evaluate(
    scorer: Scorer,
    data: Any = "toy",
    out: Path | str = "scores.jsonl",
    *,
    name: str | None = None,
    weights: str | None = None,
    step: int | None = None,
    run: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    quiet: bool = False,
    **flags: Any,
) -> list[Line]:
    """Score a V-JEPA, or any function like `copy_surprise`. docs/surprise.md has the keywords."""
    test = TestSet(data, **flags)
    if isinstance(scorer, model.VJEPA):
        config = scorer.config
        name = name or config.name
        weights = weights or checkpoint.fingerprint(scorer)
        device = devices.choose_device(device, small=config.is_toy)
        scorer.to(device)
        # Never bfloat16 unasked: it would round away the difference between a pair's two videos.
        if not dtype and device.type == "cuda":
            dtype = "float16"
    else:  # a function gets the paper's frames, and has no patches that they must divide into
        config = replace(model.SIZES["L"], patch=1)
        name = name or getattr(scorer, "__name__", type(scorer).__name__)
        device = devices.choose_device(device, small=test.is_toy)
    precision = getattr(torch, str(dtype or "float32").removeprefix("torch."))
    devices.join(device)

    protocol = choose_protocol(test.kind, config, **test.changes)
    videos = test.videos(protocol)
    if not quiet:
        count = cli.counted(len(videos), "video")
        rate = f"{protocol.fps:.3g} frames a second" if protocol.fps else f"skip {protocol.skip}"
        devices.print_main(
            f"Scoring {count} at {protocol.resolution} px and {rate} "
            f"with {name} on {device} in {precision}, into {out}"
        )

    # Every line says who was scored and how, so that no file ever mixes two of either.
    settings = {"weights": weights} if weights else {}  # a function is known by its scores alone
    settings |= {"dtype": str(precision), **test.settings, **asdict(protocol)}
    step = None if step is None else int(step)  # JSON takes no NumPy integer
    about = {"model": name, "step": step, "run": run, "settings": settings}

    with (
        cli.out_of_memory("lower --resolution or --window"),
        devices.autocast(device, precision),
        score_writer.opened(Path(out), videos, about, quiet) as file,
    ):
        if file.witness:
            confirm(file, scorer, protocol, device, precision)

        # The loop over scenes. Small ones go several at a time.
        for scenes in file.todo(together=batch_size(protocol, device)):
            results = score_videos(scorer, scenes, protocol, device, file.show)
            file.append(scenes, results)

        lines = file.lines()
        if devices.IS_MAIN and not quiet:
            report(lines, file.out, scorer, videos, protocol)
    return lines


def confirm(
    file: score_writer.Writer,
    scorer: Scorer,
    protocol: Protocol,
    device: torch.device,
    precision: torch.dtype,
) -> None:
    """Scores are resumed only by code that gives them: measure one finished scene again.

    Each of its videos gets one window, the most surprising.
    """
    for video in file.videos:
        line = file.done.get(video.label["video"])
        if line and video.scene == file.witness.scene:
            curves = np.array(line["surprise"])
            peak = curves.max(axis=0).argmax()
            again = measure(scorer, [window_at(video, protocol, peak)], protocol, device)[:, 0]
            file.confirm(curves[:, peak], again.tolist(), torch.finfo(precision).eps)
            if "avg" in line:
                file.confirm([line["avg"], line["max"]], avg_and_max(curves))


# --------------------------------------------------------------------------------------------------
# What it prints and draws

SHOWN = 20  # pairs or lone videos that get a figure


def report(
    lines: list[Line], out: Path, scorer: Any, videos: Sequence[Video], protocol: Protocol
) -> None:
    """The tables, and figures of what is the user's own."""
    listed = summarise(lines, out)[:SHOWN]
    folder = files.beside(out, ".figures")
    for some in listed:
        draw(some, folder, scorer, videos, protocol)
    if listed:
        print(f"Drew {cli.counted(len(listed), 'figure')} in {folder}")


def summarise(lines: list[Line], out: Path) -> list[Sequence[Line]]:
    """Print the tables. Gives the pairs and the lone videos that have a row of their own."""
    lines = [summarised(line) for line in lines]  # older files have no Avg and Max
    alone = [line for line in lines if "pair" not in line]
    listed: list[Sequence[Line]] = []

    if len(alone) < len(lines):
        pairs = scores.pair_up(lines, out)
        if "dataset" not in lines[0]:
            listed += pairs[:SHOWN] if "quadruplet" in lines[0] else pairs
            tables.own_pairs(listed, map(verdict, listed))

        # Pairs come in groups, such as IntPhys's blocks. As in the paper's code, each row of the
        # table is the plain mean of its groups' accuracies.
        averages = np.array(
            [[possible["avg"], impossible["avg"]] for possible, impossible in pairs]
        )
        accuracy = {}
        for row, groups in scores.subsets(pairs).items():
            by_group = [pair_accuracy(*averages[group].T) for group in groups]
            accuracy[row] = float(np.mean(by_group))
        tables.accuracies(pairs, accuracy)
        print(f"For intervals, tests and a figure: {cli.command('stats')} {out}")

    if alone and "whole" in alone[0]:  # IntPhys's test set, whose labels are secret
        benchmarks.write_submissions(alone, out)
    elif alone:
        tables.lone_videos(alone)
        listed += [[line] for line in alone]
    return listed


def verdict(pair: Sequence[Line]) -> str:
    possible, impossible = (line["avg"] for line in pair)
    if impossible == possible:
        return "a tie"
    return "right" if impossible > possible else "wrong"


def draw(
    lines: Sequence[Line],
    folder: Path,
    scorer: Any,
    videos: Sequence[Video],
    protocol: Protocol,
) -> Path:
    """The figure of a lone video or of a pair, from their lines."""
    name = lines[0].get("pair") or lines[0]["video"]
    wanted = [line["video"] for line in lines]
    videos = [video for video in videos if video.label["video"] in wanted]  # the possible one first
    end = lines[0]["spans"][-1][1]
    times = (np.arange(8) + 0.5) / 8 * end
    strips = [video.stills(times) for video in videos]
    title = name if len(lines) == 1 else f"{name}: the model's verdict is {verdict(lines)}"

    # A lone video's map is speckle, so a map is only ever the difference from a partner. We take
    # the window and the context at which the two differ most.
    heat = None
    if len(lines) == 2 and isinstance(scorer, model.VJEPA):
        gaps = np.subtract(lines[1]["surprise"], lines[0]["surprise"])
        row, column = np.argwhere(gaps == gaps.max())[0].tolist()
        context = protocol.contexts[row]
        possible, impossible = (window_at(video, protocol, column) for video in videos)
        gap = error_map(scorer, impossible, context) - error_map(scorer, possible, context)
        future = slice(context, None, masks.TUBELET)
        frames = np.array(impossible.frames[future], np.uint8)
        heat = plots.Heat(gap.numpy(), frames, impossible.times[future])

    path = folder / f"{files.plain(name)[-100:]}-{files.digest(name, 4)}.png"
    plots.surprise(lines, strips, "seconds" if videos[0].file else "frame", title, path, heat)
    return path


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    args = parse()
    flags = cli.given(args, *testsets.FLAGS)
    test = TestSet(**flags)
    if args.fps and (args.skip or test.kind != "own"):
        raise BadInput("--fps samples your own video files by their clock, in place of --skip")
    if args.copy:  # copying is less work than decoding, so it leaves half of the cores to that
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))

    for path in args.checkpoint:
        if path or not args.copy or checkpoint.candidates(test.is_toy):
            saved = checkpoint.find(path, test.is_toy)
            devices.print_main(str(saved))
            with checkpoint.strictly(saved.path):
                config = model.Config(**saved.config)
            folder, words = saved.path.parent, saved.words
        else:  # copying needs no model
            config = model.SIZES["toy" if test.is_toy else "L"]
            folder, words = Path("runs/copy"), []

        # Who is scored: one of the baselines, or the model itself.
        scorer: Scorer
        about: dict[str, Any]
        if args.copy:  # it sees the frames that the model would see
            scorer = copy_surprise
            about = dict(name="copy", weights="copy", resolution=config.resolution, fps=config.fps)
            words.append("copy")
        elif args.untrained is not None:
            scorer = untrained(config, args.untrained)
            about = dict(name="untrained")
            words.append(f"untrained{args.untrained}")
        elif args.copy_latents:
            if config.target != "latent":
                raise BadInput(f"{saved.path}: predicts pixels, so its baseline is --copy")
            scorer = model.load(saved.path)
            scorer.add_module("predictor", CopyLatents())
            about = dict(name="copy-latents")
            words.append("copy-latents")
        else:
            scorer = model.load(saved.path)
            about = dict(name=saved.name, **saved.origin)

        out = args.out or folder / test.file_name(*words, args.dtype)
        evaluate(scorer, out=out, device=args.device, dtype=args.dtype, **about | flags)


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    testsets.add_flags(parser)
    devices.add_device_flag(parser)
    add = parser.add_argument
    usual = "runs/toy for the toy test, and otherwise the only full-size model in runs/"
    add("--checkpoint", type=Path, nargs="+", default=[None], help=f"default: {usual}")
    add("--out", type=Path, help="the scores file (default: beside the checkpoint)")
    dtypes = ["float32", "float16", "bfloat16"]
    add("--dtype", choices=dtypes, help="default: float32, or float16 on CUDA")

    add = parser.add_argument_group("the baselines").add_mutually_exclusive_group().add_argument
    add("--untrained", type=cli.whole(0), metavar="SEED", help="the same model with fresh weights")
    add("--copy", action="store_true", help="no model: repeat the last context frame")
    add("--copy-latents", action="store_true", help="no predictor: repeat the last representation")

    args = parser.parse_args()
    if args.out and len(args.checkpoint) > 1:
        parser.error("each checkpoint gets a scores file beside it, so leave out --out")
    return args


if __name__ == "__main__":
    cli.run(main)
