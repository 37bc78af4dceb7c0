"""Measure surprise: how wrong a model is about what comes next. Videos in, scores out.

    python surprise.py                       # the toy model, on the toy test
    python surprise.py --data intphys        # or intphys-test, grasp, inflevel, intphys2
    python surprise.py --data a.mp4 frames/  # your own: files, folders of images, lists, episodes
    python surprise.py --data pairs/         # your own pairs: [GROUP/]{possible,impossible}/NAME

This is the violation-of-expectation method. Infants look longer at an event that breaks a law of
physics than at a like one that does not. A model's prediction error plays the part of that look.

Stop it whenever you like: the same command resumes. Under torchrun the processes share the scenes.
"""

import argparse
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import masks
import model
from common import checkpoint, cli, devices, files, report, scores, scoring, tables
from common.devices import prefetch
from common.scores import Line
from data import testsets
from data.footage import Protocol, Video
from data.testsets import TestSet

# --------------------------------------------------------------------------------------------------
# Surprise, as the paper defines it


@torch.no_grad()
def surprise(net: model.VJEPA, clips: Tensor, context: int) -> Tensor:
    """Eq. S2 for each of (B, T, H, W, 3) clips: see the first `context` frames, predict the rest.

    It is the training loss, with a mask that hides the future. It needs no labels or fine-tuning.
    """
    grid = net.config.grid(frames=clips.shape[1], resolution=clips.shape[2])
    future = masks.future(grid, context).to(net.device)
    # Block masks train two mask tokens. As in the paper's code we use the first, the short-range.
    errors, _ = net(clips.to(net.device), [future])  # (1, B), for the one mask
    return errors[0]


def video_surprise(net: model.VJEPA, video: Any, **flags: Any) -> Tensor:
    """Slide a window along a video, and measure the surprise in each place: (contexts, windows).

    `video` is a path, or uint8 frames of shape (T, H, W, 3). `flags` are the command's: skip,
    window, stride, contexts and resolution.
    """
    # Unless the flags say otherwise, frames are kept at the rate that the model was trained at, and
    # resized to its resolution. A window has 16 of them and moves by 2, and the contexts are 2, 4,
    # 6, 8 and 10 frames. A video shorter than one window is refused.
    protocol = testsets.own_protocol(
        net.config.resolution, net.config.fps, net.config.patch, **flags
    )
    pictures = [picture for _, picture in testsets.one_video(video).frames(protocol)]
    frames = torch.from_numpy(np.stack(pictures))  # (T, H, W, 3)

    last_start = len(frames) - protocol.window
    starts = list(range(0, last_start + 1, protocol.stride))
    # This last window is our addition, so that the stride cannot step over the video's end.
    if starts[-1] != last_start:
        starts.append(last_start)

    curves = torch.empty(len(protocol.contexts), len(starts))
    for column, start in enumerate(starts):
        clip = frames[start : start + protocol.window]
        for row, context in enumerate(protocol.contexts):
            curves[row, column] = surprise(net, clip[None], context).item()
    return curves


def avg_and_max(curves: Any) -> tuple[float, float]:
    """From a video's (contexts, windows) surprise to its AvgSurprise and MaxSurprise.

    Avg is best for telling the two videos of a pair apart, and Max for judging a video alone.
    """
    # Events need memories of different lengths, so each window gets the context that explains it
    # best. We do this on every test. The paper does it on IntPhys, and elsewhere picks one context
    # for each property, a figure that stats.py gives too.
    curve = np.asarray(curves, dtype=float).min(axis=0)
    return curve.mean(), curve.max()  # Eq. S3


def pair_accuracy(possible: np.ndarray, impossible: np.ndarray) -> float:
    """The percentage of pairs in which the impossible video is the more surprising."""
    right = impossible > possible
    tied = impossible == possible  # a tie counts half, so that a model that knows nothing gets 50
    return 100 * float(np.mean(right + 0.5 * tied))


# A score above 50 need not mean physics: a test may have a shortcut. Two baselines look for one.


def untrained(net: model.VJEPA, seed: int) -> model.VJEPA:
    """The paper's baseline: the same architecture, with weights that have learned nothing."""
    torch.manual_seed(seed)
    return model.VJEPA(net.config)


def copy_surprise(clips: Tensor, context: int) -> Tensor:
    """A baseline with no model: expect the last context frame to stay, and compare the pixels."""
    last_frame = clips[:, context - 1 : context].float()
    future = clips[:, context:].float()
    return (future - last_frame).abs_().flatten(1).mean(dim=1) / 255


# --------------------------------------------------------------------------------------------------
# The same numbers, several times faster
#
# The command runs this version, which computes nothing twice and never holds a whole video. A test
# holds it equal to the plain one above.


class Frame(NamedTuple):
    time: float
    pixels: Tensor  # (H, W, 3)
    digest: bytes  # a hash of the pixels


class Window(NamedTuple):
    video: Video
    start: int
    frames: tuple[Frame, ...]

    def content(self, count: int | None = None) -> bytes:
        """The same for any two windows whose first `count` frames have the same pixels."""
        return b"".join(frame.digest for frame in self.frames[:count])


SurpriseFunction = Callable[[Tensor, int], Tensor]  # like copy_surprise: clips and context to (B,)
Measure = Callable[[list[Window], Sequence[int]], Tensor]  # windows and contexts to (contexts, B)


def sliding_windows(video: Video, protocol: Protocol) -> Iterator[Window]:
    """The windows of `video_surprise`, each as soon as its last frame is decoded."""
    recent: deque[Frame] = deque(maxlen=protocol.window)
    start = -protocol.window
    for time, pixels in video.frames(protocol):
        digest = hashlib.sha256(pixels.data).digest()[:12]
        recent.append(Frame(time, torch.from_numpy(pixels), digest))
        start += 1
        if start >= 0 and start % protocol.stride == 0:
            yield Window(video, start, tuple(recent))
    # Your own videos get one more window, which ends on the last frame. The benchmarks keep the
    # paper's windows.
    if protocol.last_window and start % protocol.stride:
        yield Window(video, start, tuple(recent))


def clips_of(windows: list[Window], device: torch.device) -> Tensor:
    frames = [frame for window in windows for frame in window.frames]
    # Windows overlap, so each frame is sent to the device once, and they are put together there.
    distinct = {frame.digest: frame.pixels for frame in frames}
    sent = {digest: pixels.to(device) for digest, pixels in distinct.items()}
    clips = torch.stack([sent[frame.digest] for frame in frames])
    return clips.unflatten(0, (len(windows), -1))  # (B, T, H, W, 3)


def fast_surprise(net: model.VJEPA, windows: list[Window], contexts: Sequence[int]) -> Tensor:
    """`surprise` for each context and each window."""
    clips = clips_of(windows, net.device)
    grid = net.config.grid(frames=clips.shape[1], resolution=clips.shape[2])
    patches, positions = model.tokenise(clips, net.config)
    errors = []
    with torch.inference_mode(), devices.fastest_products(net.device):
        # The targets come from the whole window, so all contexts share them.
        targets = net.targets(patches, positions)
        for context in contexts:
            # The videos of a pair begin alike, and the same past has the same prediction.
            pasts = [window.content(context) for window in windows]
            distinct = list(dict.fromkeys(pasts))
            first_with_each = [pasts.index(past) for past in distinct]
            which_past = [distinct.index(past) for past in pasts]

            future = masks.future(grid, context).to(net.device)
            predictions = net.predict(patches[first_with_each], positions, future, mask_index=0)
            distances = net.distance(predictions[which_past], model.take(targets, future.target))
            errors.append(distances.mean(dim=1))
    return torch.stack(errors)


@torch.no_grad()
def any_surprise(
    function: SurpriseFunction,
    device: torch.device,
    batch_size: int,
    windows: list[Window],
    contexts: Sequence[int],
) -> Tensor:
    """What `fast_surprise` is for a V-JEPA, for a model of which we know only its function."""
    errors = torch.empty(len(contexts), len(windows), dtype=torch.float64)
    # `score_videos` keeps a scene's windows together, so it may give more than `batch_size`.
    for first in range(0, len(windows), batch_size):
        some = slice(first, first + batch_size)
        clips = clips_of(windows[some], device).float()
        for row, context in enumerate(contexts):
            # Someone else's function may change its input, so it gets a clone.
            given = clips if function is copy_surprise else clips.clone()
            errors[row, some] = checked(function(given, context), len(clips))
    return errors


def checked(errors: Any, count: int) -> Tensor:
    errors = torch.as_tensor(errors).cpu()
    if errors.shape != (count,):
        found = f"gave the shape {tuple(errors.shape)} for {cli.counted(count, 'clip')}"
        raise cli.BadInput(f"the surprise function {found}; it must give one number for each")
    return errors


def score_videos(
    measure: Measure,
    protocol: Protocol,
    batch_size: int,
    videos: list[Video],
    progress: scoring.Progress = lambda text: None,
) -> list[Line]:
    """Each video's curves. A window that occurs twice, anywhere among them, is measured once."""
    lines: dict[Video, Line] = {video: {"starts": [], "spans": []} for video in videos}
    contents: dict[Video, list[bytes]] = {video: [] for video in videos}

    def batches() -> Iterator[list[Window]]:
        batch, seen = [], set()
        for moment in moments(videos, protocol):
            for window in moment:
                first, last = window.frames[0], window.frames[-1]
                lines[window.video]["starts"].append(window.start)
                lines[window.video]["spans"].append([round(first.time, 3), round(last.time, 3)])
                contents[window.video].append(window.content())
                if window.content() not in seen:
                    seen.add(window.content())
                    batch.append(window)
            if len(batch) >= batch_size:
                yield batch
                batch = []
        if batch:
            yield batch

    # A thread decodes the next batch while the model works on this one.
    errors_of: dict[bytes, list[float]] = {}
    for batch in prefetch(batches()):
        progress(f"window at frame {batch[0].start}")
        errors = measure(batch, protocol.contexts)  # (contexts, B)
        for window, by_context in zip(batch, errors.T.tolist()):
            errors_of[window.content()] = by_context

    for video in videos:
        by_window = [errors_of[content] for content in contents[video]]
        lines[video]["surprise"] = np.transpose(by_window).tolist()
    return [{"contexts": list(protocol.contexts), **lines[video]} for video in videos]


def windows_in_a_batch(config: model.Config, protocol: Protocol, device: torch.device) -> int:
    """Enough to keep the device busy."""
    tokens = max(config.grid(protocol.window, protocol.resolution).size, 32)
    return max(1, (32_768 if device.type == "cuda" else 2048) // tokens)


def moments(videos: list[Video], protocol: Protocol) -> Iterator[list[Window]]:
    """Move through the videos of a scene together, so that the same pasts meet in one batch."""
    for _, scene in itertools.groupby(videos, key=lambda video: video.label["scene"]):
        streams = [sliding_windows(video, protocol) for video in scene]
        for windows in itertools.zip_longest(*streams):
            yield [window for window in windows if window]


# --------------------------------------------------------------------------------------------------
# A whole test, from the videos to the scores file and its summary


def evaluate(
    scorer: model.VJEPA | SurpriseFunction,
    data: Any = "toy",
    out: Path | str = "scores.jsonl",
    *,
    name: str | None = None,
    weights: str | None = None,
    step: int | None = None,
    resolution: int | None = None,
    fps: float | None = None,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    **flags: Any,
) -> list[Line]:
    """Score a V-JEPA, or any function like `copy_surprise`. docs/surprise.md has the keywords."""
    test = data if isinstance(data, TestSet) else TestSet(data, resolution=resolution, **flags)
    if isinstance(scorer, model.VJEPA):
        config = scorer.config
        is_toy = config.is_toy
        patch = config.patch
    else:  # a function gets the paper's frames, and has no patches that they must divide into
        config = model.SIZES["L"]
        patch = 1
        is_toy = test.is_toy
    device = devices.choose_device(device, small=is_toy)
    devices.join(device)

    # The protocol is which frames are kept, and the windows and contexts. The flags may change it.
    #   your own videos   as in `video_surprise`
    #   IntPhys, GRASP    every 2nd and every 10th frame, windows of 16, contexts 2 to 10 (Table S3)
    #   InfLevel          every 5th frame, windows of 32, contexts 4 to 20
    #   the toy test      every frame, windows of 16, contexts 4 and 8
    protocol = test.protocol(resolution or config.resolution, fps or config.fps, patch)
    batch_size = windows_in_a_batch(config, protocol, device)

    measure: Measure
    if isinstance(scorer, model.VJEPA):
        measure = partial(fast_surprise, scorer.to(device))
        name = name or config.name
        weights = weights or checkpoint.fingerprint(scorer)
        # Never bfloat16 unasked: it would round away the difference between a pair's two videos.
        dtype = dtype or ("float16" if device.type == "cuda" else "float32")
    else:
        measure = partial(any_surprise, scorer, device, batch_size)
        name = name or getattr(scorer, "__name__", type(scorer).__name__)
        weights = weights or fingerprint(scorer, protocol, device)
        dtype = dtype or "float32"

    videos = test.videos(protocol)
    count = cli.counted(len(videos), "video")
    devices.print_main(f"Scoring {count} with {name} on {device} in {dtype}, into {out}")
    score = partial(score_videos, measure, protocol, batch_size)
    settings = {"weights": weights, "dtype": f"torch.{dtype}", **test.settings, **asdict(protocol)}
    about = {"model": name, "settings": settings} | ({} if step is None else {"step": step})
    with (
        cli.out_of_memory("lower --resolution or --window"),
        devices.autocast(device, getattr(torch, dtype)),
    ):
        return write_scores(Path(out), videos, score, about, together=batch_size)


@torch.no_grad()
def fingerprint(function: SurpriseFunction, protocol: Protocol, device: torch.device) -> str:
    """Know a function by what it makes of one clip, so that no other can resume its scores."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        clip = 255 * torch.rand(1, protocol.window, protocol.resolution, protocol.resolution, 3)
        error = checked(function(clip.to(device), protocol.contexts[0]), 1)
    return files.digest(f"{error.item():.5g}", length=16)


def write_scores(
    out: Path,
    videos: Sequence[Video],
    score: Callable[..., list[Line]],
    about: Line,
    **options: Any,
) -> list[Line]:
    """Append a line for each video that the file lacks, and sum them all up."""
    lines, failures = scoring.fill(out, videos, score, about, **options)
    if lines:  # only the main process has them
        summarise(lines, videos, out)
    scoring.tell_of(failures)
    return lines


def summarise(lines: list[Line], videos: Sequence[Video], out: Path) -> None:
    stills = report.stills_of(videos)

    # Pairs come in groups, such as IntPhys's blocks. As in the paper's code, each row of the table
    # is the plain mean of its groups' accuracies.
    if any("pair" in line for line in lines):
        pairs = scores.pair_up(lines, out)
        averages = np.array([[avg_and_max(line["surprise"])[0] for line in pair] for pair in pairs])
        accuracy = {}
        for row, groups in scores.subsets(pairs).items():
            accuracy[row] = float(np.mean([pair_accuracy(*averages[group].T) for group in groups]))
        if "dataset" not in lines[0]:  # the user's own
            report.each_pair(pairs, averages, stills, out)
        tables.accuracies(pairs, accuracy)
        print(f"For intervals, tests and a figure: {cli.command('stats')} {out}")

    # Videos with no partner get their Avg and Max.
    alone = [line for line in lines if "pair" not in line]
    summaries = np.array([avg_and_max(line["surprise"]) for line in alone])
    if lines[0].get("dataset") == "intphys-test":
        report.leaderboard(alone, summaries, out)
    elif alone:
        report.each_video(alone, summaries, stills, out)


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    args = parse()
    test = TestSet(**cli.given(args, *testsets.FLAGS))
    if args.copy:  # copying is less work than decoding, so it leaves half of the cores to that
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    for path in args.checkpoint:
        if args.copy:
            score_copying(path, test, args)
        else:
            score_checkpoint(path, test, args)


def score_checkpoint(path: Path | None, test: TestSet, args: argparse.Namespace) -> None:
    saved = checkpoint.find(path, test.is_toy)
    devices.print_main(str(saved))
    net, name, step, words = model.load(saved.path), saved.name, saved.step, saved.words
    if args.untrained is not None:
        net, name, step = untrained(net, args.untrained), "untrained", None
        words.append(f"untrained{args.untrained}")
    out = args.out or saved.path.parent / test.file_name(*words, args.dtype)
    evaluate(net, test, out, name=name, step=step, device=args.device, dtype=args.dtype)


def score_copying(path: Path | None, test: TestSet, args: argparse.Namespace) -> None:
    """Copying sees the frames that the model sees, and lies beside it, if there is a model."""
    saved = checkpoint.find(path, test.is_toy) if path else checkpoint.default(test.is_toy)
    if saved:
        config = model.Config(**saved.config)
        out = args.out or saved.path.parent / test.file_name(*saved.words, "copy")
    else:
        config = model.SIZES["toy" if test.is_toy else "L"]
        out = args.out or Path("runs/copy", test.file_name("copy"))
    frames: dict[str, Any] = {"resolution": config.resolution, "fps": config.fps}
    evaluate(copy_surprise, test, out, name="copy", weights="copy", device=args.device, **frames)


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    testsets.add_flags(parser)
    add = parser.add_argument
    usual = "runs/toy for the toy test, and otherwise the newest model of real video in runs/"
    add(
        "--checkpoint", type=Path, nargs="+", default=[None], help=f"one or more (default: {usual})"
    )
    add("--out", type=Path, help="the scores file (default: beside the checkpoint)")
    add(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="default: float32, or float16 on CUDA",
    )
    devices.add_device_flag(parser)
    add = parser.add_argument_group("the baselines").add_mutually_exclusive_group().add_argument
    add("--untrained", type=cli.whole(0), metavar="SEED", help="the same model with fresh weights")
    add("--copy", action="store_true", help="no model: repeat the last context frame")
    args = parser.parse_args()
    if args.out and len(args.checkpoint) > 1:
        parser.error("each checkpoint gets a scores file beside it, so leave out --out")
    return args


if __name__ == "__main__":
    cli.run(main)
