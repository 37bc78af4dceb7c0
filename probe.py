"""What does a representation know? Freeze an encoder, and read physical quantities off its output.

    python probe.py                                              # the toy model, in the toy world
    python probe.py --data tworoom.h5 --checkpoint runs/tworoom  # LeWorldModel's episodes
    python probe.py --latents latents.npz                        # any other model's representations

This is the evaluation of LeWorldModel (Maes et al., arXiv 2603.19312). A probe is a small model
that learns to predict a quantity, such as a position, from a representation. A linear probe finds
what lies in plain view, and an MLP probe also what is tangled. An untrained encoder is the baseline
for both, because random features know a good deal too.

The paper leaves the details open. Here the MLP is added to the linear probe, and the mean squared
error (MSE) is in z-scores.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import model
from common import checkpoint, cli, devices, files, latents, plots, tables
from common.latents import Latents
from data import episodes, toy
from masks import TUBELET

# --------------------------------------------------------------------------------------------------
# 1. Encode


@torch.inference_mode()
def encode(net: model.VJEPA, clips: Tensor) -> np.ndarray:
    """From (B, T, H, W, 3) clips to one representation for each time step: (B * T / 2, 9 * D)."""
    patches, positions = model.tokenise(clips.to(net.device), net.config)
    # We probe the encoder, since the predictor builds on its output. It gets the whole clip, later
    # frames too. So unlike LeWorldModel's encoder of single frames, it can know a velocity.
    tokens = net.encoder(patches, positions).cpu()  # (B, N, D)
    # A token says what is there, and its place in the grid says where. The mean of all tokens would
    # lose the where. So pool each time step to 3 x 3 cells, and set those side by side.
    side = clips.shape[2] // net.config.patch
    maps = tokens.view(-1, side, side, net.config.width).permute(0, 3, 1, 2)
    cells = F.adaptive_avg_pool2d(maps, min(3, side))  # (B * T / 2, D, 3, 3)
    return cells.flatten(1).numpy()


def represent(piece: range | episodes.Episode, **encoders: model.VJEPA) -> Latents:
    """What a probe works on, for some of the toy world's clips or for a recorded episode.

    `represent(range(300), z=net)` gives arrays with a row for each time step of 300 clips: the
    representation `z`, the `episode` that it is from, and the true `position` and `velocity`.
    """
    config = encoders["z"].config
    if isinstance(piece, range):
        clips, truth = toy.lone_objects(piece, config.frames, config.resolution)
    else:
        clips, truth = piece.clips(config.frames, config.resolution)
    # A time step spans two frames, and gets the later one's truth.
    rows = {name: by_frame[TUBELET - 1 :: TUBELET] for name, by_frame in truth.items()}
    for name, net in encoders.items():
        rows[name] = np.concatenate([encode(net, batch) for batch in clips.split(50)])
    return rows


# --------------------------------------------------------------------------------------------------
# 2. Split by episode


class Splits(NamedTuple):
    """A tensor for each split: a probe learns from one, is tuned on one, and is judged on one."""

    train: Tensor
    validation: Tensor
    test: Tensor


def split(episode: np.ndarray) -> list[np.ndarray]:
    """Which rows are for training (80% of the episodes), validation (10%) and the test (10%).

    `episode` says which video each row is from. Never split by row: neighbouring frames are near
    copies, so the probe would only have to remember.
    """
    names, episode_of_row = np.unique(episode, return_inverse=True)
    rank = np.random.default_rng(0).permutation(len(names))[episode_of_row]  # shuffle the episodes
    tenth = max(1, len(names) // 10)
    test = rank < tenth
    train = rank >= 2 * tenth
    return [train, ~train & ~test, test]


def standardise(values: np.ndarray, splits: list[np.ndarray]) -> Splits:
    """z-scores, by the mean and SD of the training rows alone, so that the test leaks nothing."""
    train = values[splits[0]]
    mean = train.mean(axis=0, dtype=float)
    sd = train.std(axis=0, dtype=float)
    varies = sd > 1e-7 * abs(mean) + 1e-12  # a constant column has no z-score, and is left out
    z_scores = (values[:, varies] - mean[varies]) / sd[varies]
    return Splits(*(torch.tensor(z_scores[rows]).float() for rows in splits))


# --------------------------------------------------------------------------------------------------
# 3. The linear probe


def linear_probe(x: Splits, y: Splits) -> Splits:
    """Ridge regression from x to y, in closed form. Gives its predictions for every split."""
    # There is no intercept, since x and y are centred. Sums of a million rows need float64.
    X, Y = x.train.double(), y.train.double()
    XtX, XtY = X.T @ X, X.T @ Y
    identity = torch.eye(len(XtX))

    # Too small a penalty learns the training rows by heart, and too large a one learns nothing.
    # So try many, and keep the one that does best on the validation rows.
    penalties = len(X) * torch.logspace(-7, 4, 23)
    tried = [torch.linalg.solve(XtX + penalty * identity, XtY).float() for penalty in penalties]
    best = min(tried, key=lambda weights: F.mse_loss(x.validation @ weights, y.validation))
    return Splits(*(rows @ best for rows in x))


# --------------------------------------------------------------------------------------------------
# 4. The MLP probe


def mlp_probe(x: Splits, y: Splits, linear: Splits) -> Tensor:
    """One hidden layer, added to the `linear` probe's predictions. Gives the test rows'."""
    # The MLP learns only the linear probe's residual. On its own, gradient descent misses the
    # low-variance directions of x, and would report as absent what the linear probe can read.
    residual = Splits(*(truth - prediction for truth, prediction in zip(y, linear)))

    count, inputs = x.train.shape
    if inputs == 0:  # a collapsed encoder: all that is left is to predict the mean
        return linear.test
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, y.train.shape[1]))
    batch, lr = 256, 3e-3
    steps = min(max(20 * count // batch, 1000), 10_000)  # twenty epochs, within bounds
    optimizer = torch.optim.AdamW(mlp.parameters(), lr, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.1)

    # Early stopping: keep the moment that does best on the validation rows. We start from the
    # linear probe's own error, so the MLP is used only if it helps.
    best_error = residual.validation.square().mean()
    best_prediction = linear.test
    for step in range(1, steps + 1):
        rows = torch.randint(count, (batch,))
        loss = F.mse_loss(mlp(x.train[rows]), residual.train[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (steps // 25) == 0 or step == steps:
            with torch.no_grad():
                error = F.mse_loss(mlp(x.validation), residual.validation)
                if error < best_error:
                    best_error = error
                    best_prediction = linear.test + mlp(x.test)
    return best_prediction


# --------------------------------------------------------------------------------------------------
# 5. MSE and r


def mse_and_r(prediction: Tensor, truth: Tensor) -> dict[str, float]:
    """The mean squared error, and Pearson's r averaged over the quantity's columns.

    The truth is in z-scores, so always predicting the mean gives an MSE of about 1, and an r of 0.
    """
    # r is the cosine of the angle between the two, once each has lost its mean.
    r = F.cosine_similarity(prediction - prediction.mean(0), truth - truth.mean(0), dim=0)
    return {"mse": F.mse_loss(prediction, truth).item(), "r": r.mean().item()}


# --------------------------------------------------------------------------------------------------
# All of it, for one quantity

Result = dict[str, Any]


def fit(z: np.ndarray, y: Splits, splits: list[np.ndarray]) -> tuple[Result, Result]:
    """Both probes on one encoder's output: their MSE and r, and their predictions for the test."""
    # A unit that seldom fires has a tiny SD. When it does fire, its z-score can be in the millions,
    # and that one row would swamp the result. Ordinary units never come near this limit.
    x = Splits(*(rows.clamp(-10, 10) for rows in standardise(z, splits)))
    linear = linear_probe(x, y)
    predictions = {"linear": linear.test, "mlp": mlp_probe(x, y, linear)}
    result: Result = {kind: mse_and_r(guess, y.test) for kind, guess in predictions.items()}
    result["mlp"]["linear_only"] = result["mlp"] == result["linear"]  # the MLP never helped
    return result, predictions


def probe(rows: Latents, name: str) -> tuple[Result, Result]:
    """How well `z` and the baseline tell a quantity; and the test's predictions, for a figure."""
    quantity = np.column_stack([rows[name]])  # (N, K), also if it is one number a row
    # A quantity is NaN where it has no value, as when the object is out of the picture.
    known = np.flatnonzero(~np.isnan(quantity).any(axis=1))
    episode = rows["episode"][known]
    count = len(np.unique(episode))
    result: Result = {"episodes": count, "rows": len(known)}
    if count < 3:
        return result | {"note": "too few episodes: each of the three splits needs one"}, {}
    if count < 30:
        result["note"] = f"too few episodes to trust: {count}, and a tenth are the test"

    splits = [known[chosen] for chosen in split(episode)]
    y = standardise(quantity, splits)
    if not y.train.numel():
        return result | {"note": "constant, so there is nothing to predict"}, {}

    measures, shown = fit(rows["z"], y, splits)
    if "untrained" in rows:
        measures["untrained"], shown["untrained"] = fit(rows["untrained"], y, splits)
    return result | measures, shown | {"true": y.test}


# --------------------------------------------------------------------------------------------------
# The command


def main() -> None:
    args = parse()
    if args.latents:
        rows = latents.read(args.latents)
        out = args.out or args.latents.with_name(f"{args.latents.stem}-probe")
    else:
        rows, out = from_checkpoint(args)
    source = args.latents or args.data
    if fault := latents.fault(rows):
        raise cli.BadInput(f"{source}: {fault}; see docs/reference.md")

    results, shown = {}, {}
    for name in tqdm(latents.quantities(rows), "fitting", unit="quantity"):
        results[name], shown[name] = probe(rows, name)
    if not any(shown.values()):
        raise cli.BadInput(f"{source}: nothing can be probed ({name}: {results[name]['note']})")

    with files.atomically(out / "probe.json") as file:
        file.write(json.dumps(results, indent=1, allow_nan=False).encode())
    plots.probes(results, shown, out / "probe.png")
    tables.probes(results)
    print(f"Wrote probe.json and probe.png in {out}")


def from_checkpoint(args: argparse.Namespace) -> tuple[Latents, Path]:
    """Encode the data with a V-JEPA and with its untrained twin. Also gives the results' folder."""
    saved = checkpoint.find(args.checkpoint, toy=args.data == "toy")
    net = model.load(saved.path)
    device = devices.choose_device(args.device, small=net.config.is_toy)
    torch.manual_seed(0)
    encoders = {"z": net.to(device), "untrained": model.VJEPA(net.config).to(device)}

    # The data comes in pieces, and each is kept once it is encoded, so that a stopped run resumes.
    pieces: list[Any]
    if args.data == "toy":
        count = args.episodes or 2000
        pieces = [range(first, min(first + 100, count)) for first in range(0, count, 100)]
        stem = "toy"
    else:
        path = Path(args.data)
        pieces = episodes.listed(path, shortest=net.config.frames)[: args.episodes or 500]
        count = len(pieces)
        stem = files.unique_stem(path)

    words = ["probe", stem, *saved.words]
    if args.episodes:
        words.append(str(count))
    out = args.out or saved.path.with_name("-".join(words))
    print(f"{saved}\nProbing it on {cli.counted(count, 'episode')} of {args.data}, on {device}")
    jobs = [partial(represent, piece, **encoders) for piece in pieces]
    with devices.fastest_products(device):
        return latents.collect(jobs, out, identity=pieces), out


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", default="toy", help="toy, or an HDF5 file of episodes")
    add("--latents", type=Path, help="an .npz with z, episode and quantities, from any model")
    add = parser.add_argument
    add("--checkpoint", type=Path, help="default: as for surprise.py")
    add("--episodes", type=cli.whole(1, 10**6), help="how many (default: 500, or 2000 toy clips)")
    add("--out", type=Path, help="a folder for the results (default: beside the input)")
    devices.add_device_flag(parser)
    return parser.parse_args()


if __name__ == "__main__":
    cli.run(main)
