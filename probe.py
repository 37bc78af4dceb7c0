"""What do the latents know? Freeze an encoder, and try to read physical quantities off its output.

    python probe.py                                                    # the toy model, in the toy world
    python probe.py --data tworoom.h5 --checkpoint runs/tworoom        # LeWorldModel's episodes
    python probe.py --latents latents.npz                              # any other model's latents

A linear probe finds what lies in plain view, and an MLP what is there at all. An untrained encoder
stands beside both, because random features know a good deal too.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import model
from common import cli, distributed, latents, plots, tables
from common.cli import BadInput
from common.latents import Latents
from data import episodes, naming, toy
from masks import TUBELET

Result = dict[str, Any]


class Parts(NamedTuple):
    """The rows that a probe learns from, those that choose its settings, and those that judge it."""

    train: Tensor
    valid: Tensor
    test: Tensor


def ridge(x: Parts, y: Parts) -> Tensor:
    """The linear probe's weights, in closed form, with the penalty that does best on the validation rows.

    The weights are (X'X + penalty)^-1 X'y. Once X'X is diagonalised, each penalty costs a division.
    """
    gram = sum(rows.double().T @ rows.double() for rows in x.train.split(8192))
    spectrum, axes = torch.linalg.eigh(gram)
    aligned = axes.T @ (x.train.T @ y.train).double()
    penalties = len(x.train) * torch.logspace(-7, 4, 23)
    options = ((axes @ (aligned / (spectrum[:, None] + penalty))).float() for penalty in penalties)
    return min(options, key=lambda weights: F.mse_loss(x.valid @ weights, y.valid).item())


def mlp(x: Parts, y: Parts) -> Tensor:
    """The test rows' guesses by one hidden layer, as it was when it did best on the validation rows."""
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(x.train.shape[1], 256), nn.ReLU(), nn.Linear(256, y.train.shape[1])
    )
    steps = min(max(20 * len(x.train) // 256, 1000), 10_000)  # twenty epochs, within reason
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.1)
    best, guess = y.valid.square().mean().item(), torch.zeros_like(y.test)
    for step in range(steps):
        rows = torch.randint(len(x.train), (256,))
        F.mse_loss(net(x.train[rows]), y.train[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if (steps - 1 - step) % (steps // 25) == 0:
            with torch.no_grad():
                if (error := F.mse_loss(net(x.valid), y.valid).item()) < best:
                    best, guess = error, net(x.test)
    return guess


def fit(x: Parts, y: Parts) -> dict[str, Tensor]:
    """Both probes' guesses for the test rows.

    The MLP learns what the linear probe leaves. On its own, gradient descent misses what lies in the
    latents' faintest directions, and would report as absent what a straight line can read.
    """
    weights = ridge(x, y)
    linear = Parts(*(rows @ weights for rows in x))
    rest = Parts(*(truth - guess for truth, guess in zip(y, linear)))
    return {"linear": linear.test, "mlp": linear.test + mlp(x, rest)}


def split(episode: np.ndarray) -> list[np.ndarray]:
    """80% of the episodes to train on, 10% to validate and 10% to test.

    Never split by row: neighbouring frames are near copies, so the probe would only have to remember.
    """
    names, index = np.unique(episode, return_inverse=True)
    place = np.random.default_rng(0).permutation(len(names))[index]
    tenth = max(1, len(names) // 10)
    return [place >= 2 * tenth, (place >= tenth) & (place < 2 * tenth), place < tenth]


def standardise(values: np.ndarray, parts: list[np.ndarray]) -> Parts:
    """z-scores, by the training part's mean and SD. A column that is constant there is left out."""
    train = values[parts[0]]
    mean, sd = train.mean(axis=0, dtype=float), train.std(axis=0, dtype=float)
    varies = sd > 1e-7 * np.abs(mean) + 1e-12
    scaled = ((values[rows][:, varies] - mean[varies]) / sd[varies] for rows in parts)
    return Parts(*(torch.from_numpy(rows).float() for rows in scaled))


def measure(guess: Tensor, truth: Tensor) -> Result:
    """The MSE, which is about 1 for always guessing the mean, and the mean of each column's Pearson r."""
    a, b = guess.double() - guess.double().mean(dim=0), truth.double() - truth.double().mean(dim=0)
    r = F.cosine_similarity(a, b, dim=0, eps=1e-9)
    return {"mse": F.mse_loss(guess, truth).item(), "r": r.mean().item()}


def probe(found: Latents, values: np.ndarray) -> tuple[Result, dict[str, Tensor]]:
    """One quantity's results, and the test part's true and guessed values, to draw."""
    encoders = {name: found[name] for name in ("z", "untrained") if name in found}
    known = np.all(
        [np.isfinite(array).all(axis=1) for array in (values, *encoders.values())], axis=0
    )
    result: Result = {"episodes": len(np.unique(found["episode"][known])), "rows": int(known.sum())}
    if result["episodes"] < 3:
        return result | {
            "note": "too few episodes: training, validation and the test need one each"
        }, {}
    parts = [np.flatnonzero(known)[rows] for rows in split(found["episode"][known])]
    y = standardise(values, parts)
    if not y.train.shape[1]:
        return result | {"note": "constant, so there is nothing to predict"}, {}
    if result["episodes"] < 30:
        result["note"] = (
            f"too few episodes to trust: {result['episodes']}, and a tenth are the test"
        )

    shown = {"true": y.test}
    for name, z in encoders.items():
        x = standardise(z, parts)
        guesses = fit(x, y) if x.train.shape[1] else {"linear": 0 * y.test, "mlp": 0 * y.test}
        measures = {kind: measure(guess, y.test) for kind, guess in guesses.items()}
        if name == "z":
            result, shown = result | measures, shown | guesses
        else:
            result["untrained"] = measures
    return result, shown


@torch.inference_mode()
def encode(net: model.VJEPA, clips: Tensor) -> np.ndarray:
    """(B, T, H, W, 3) clips to a latent for each time step: (B * T / 2, 9 D).

    With RoPE, a token says what is there, and its place in the grid says where. Their mean would lose
    the where. So pool each time step to 3 x 3 cells, and set those side by side.
    """
    grid = net.config.grid(clips.shape[1], clips.shape[2])
    tokens = net.encoder(*model.tokenise(clips.to(net.device), net.config)).cpu()
    maps = tokens.view(-1, grid.rows, grid.columns, tokens.shape[-1]).permute(0, 3, 1, 2)
    return F.adaptive_avg_pool2d(maps, min(3, grid.rows)).flatten(1).numpy()


def rows_of(nets: dict[str, model.VJEPA], load: Callable[[], tuple[Tensor, Latents]]) -> Latents:
    """`load` gives whole clips, and the truth for each frame. A time step gets its later frame's."""
    clips, truth = load()
    z = {
        name: np.concatenate([encode(net, some) for some in clips.split(50)])
        for name, net in nets.items()
    }
    return z | {name: values[TUBELET - 1 :: TUBELET] for name, values in truth.items()}


def from_checkpoint(args: argparse.Namespace) -> tuple[Latents, Path]:
    path = naming.checkpoint(args.checkpoint, toy=args.data == "toy")
    net, saved = model.load(path)
    config, device = net.config, distributed.join()
    torch.manual_seed(0)
    nets = {"z": net.to(device), "untrained": model.VJEPA(config).to(device)}
    if args.data == "toy":
        count, name, content = args.episodes or 2000, "toy", ""
        groups = [range(count)[first : first + 100] for first in range(0, count, 100)]
        loads = [
            partial(toy.lone_objects, group, config.frames, config.resolution) for group in groups
        ]
    else:
        found = episodes.listed(Path(args.data), shortest=config.frames)[: args.episodes or 500]
        count, name, content = len(found), naming.stem(Path(args.data)), episodes.name(found)
        loads = [partial(one.clips, config.frames, config.resolution) for one in found]

    words = [
        "probe",
        name,
        *naming.weights(path, saved),
        *([str(args.episodes)] if args.episodes else []),
    ]
    out = args.out or path.with_name("-".join(words))
    print(f"Probing {path} on {cli.counted(count, 'episode')} of {args.data}", flush=True)
    jobs = [partial(rows_of, nets, load) for load in loads]
    return latents.collect(jobs, out, identity=(model.fingerprint(net), count, content)), out


def main() -> None:
    args = parse()
    if args.latents:
        found = latents.read(args.latents)
        out = args.out or args.latents.with_name(f"{args.latents.stem}-probe")
    else:
        found, out = from_checkpoint(args)
    results, shown = {}, {}
    for name, values in tqdm(latents.quantities(found).items(), "fitting", unit="quantity"):
        results[name], shown[name] = probe(found, values)
    if not any(shown.values()):
        name, result = next(iter(results.items()))
        raise BadInput(
            f"{args.latents or args.data}: nothing can be probed ({name}: {result['note']})"
        )

    tables.probes(results)
    out.mkdir(parents=True, exist_ok=True)
    (out / "probe.json").write_text(json.dumps(results, indent=1, allow_nan=False))
    plots.probes(results, shown, out / "probe.png")
    print(f"Wrote {out / 'probe.json'} and {out / 'probe.png'}")


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", default="toy", help="toy, or an HDF5 file of episodes")
    add(
        "--latents",
        type=Path,
        help="an .npz with z, episode and quantities, in place of a checkpoint",
    )
    add = parser.add_argument
    add("--checkpoint", type=Path, help="default: runs/toy for toy data, else the newest in runs/")
    add(
        "--episodes",
        type=cli.whole(1, 10**6),
        help="how many to use (default: 500, or 2000 toy clips)",
    )
    add(
        "--out", type=Path, help="a folder for probe.json and probe.png (default: beside the input)"
    )
    return parser.parse_args()


if __name__ == "__main__":
    cli.run(main)
