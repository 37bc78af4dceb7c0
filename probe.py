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
from common import checkpoint, cli, devices, files, latents, plots, tables
from common.latents import Latents
from data import episodes, toy
from masks import TUBELET

# --------------------------------------------------------------------------------------------------
# 1. Encode


@torch.inference_mode()
def encode(net: model.VJEPA, clips: Tensor) -> np.ndarray:
    """From (B, T, H, W, 3) clips to one representation for each time step: (B * T / 2, 9 * D)."""
    grid = net.config.grid(frames=clips.shape[1], resolution=clips.shape[2])
    patches, positions = model.tokenise(clips.to(net.device), net.config)
    # We probe the encoder, since the predictor builds on its output. It gets the whole clip, later
    # frames too. So unlike LeWorldModel's encoder of single frames, it can know a velocity.
    tokens = net.encoder(patches, positions).cpu()  # (B, N, D)
    # A token says what is there, and its place in the grid says where. The mean of all tokens would
    # lose the where. So pool each time step to 3 x 3 cells, and set those side by side.
    maps = tokens.view(-1, grid.rows, grid.columns, net.config.width).permute(0, 3, 1, 2)
    cells = F.adaptive_avg_pool2d(maps, min(3, grid.rows))  # (B * T / 2, D, 3, 3)
    return cells.flatten(1).numpy()


def truth_by_time_step(truth_by_frame: np.ndarray) -> np.ndarray:
    """A time step spans two frames, and gets the later one's quantity.

    In the toy world the quantities are an object's position and its velocity.
    """
    return truth_by_frame[TUBELET - 1 :: TUBELET]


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
    episode_rank = np.random.default_rng(0).permutation(len(names))  # shuffle the episodes
    row_rank = episode_rank[episode_of_row]
    tenth = max(1, len(names) // 10)
    test = row_rank < tenth
    validation = ~test & (row_rank < 2 * tenth)
    train = ~test & ~validation
    return [train, validation, test]


def standardise(values: np.ndarray, splits: list[np.ndarray]) -> Splits:
    """z-scores, by the mean and SD of the training rows alone, so that the test leaks nothing."""
    train_rows, _, _ = splits
    train = values[train_rows]
    mean = train.mean(axis=0, dtype=float)
    sd = train.std(axis=0, dtype=float)
    varies = sd > 1e-7 * np.abs(mean) + 1e-12  # a constant column has no z-score, and is left out

    def z_scores(rows: np.ndarray) -> Tensor:
        return torch.from_numpy((values[rows][:, varies] - mean[varies]) / sd[varies]).float()

    return Splits(*map(z_scores, splits))


# --------------------------------------------------------------------------------------------------
# 3. The linear probe


def linear_probe(x: Splits, y: Splits) -> Splits:
    """Ridge regression from x to y, in closed form. Gives its predictions for every split."""
    # The weights are (X'X + penalty I)^-1 X'y, with no intercept, since x and y are centred. Sums
    # of a million rows need float64, which we take a piece at a time to spare memory.
    pieces = list(zip(x.train.split(8192), y.train.split(8192)))
    XtX = sum(X.double().T @ X.double() for X, _ in pieces)
    Xty = sum(X.double().T @ Y.double() for X, Y in pieces)
    # With X'X = V diag(eigenvalues) V', the inverse for any penalty is a mere division.
    eigenvalues, V = torch.linalg.eigh(XtX)

    def weights_for(penalty: Tensor) -> Tensor:
        return (V @ (V.T @ Xty / (eigenvalues[:, None] + penalty))).float()

    def validation_error(weights: Tensor) -> float:
        return F.mse_loss(x.validation @ weights, y.validation).item()

    # Too small a penalty learns the training rows by heart, and too large a one learns nothing.
    penalties = len(x.train) * torch.logspace(-7, 4, 23)
    weights = min(map(weights_for, penalties), key=validation_error)
    return Splits(x.train @ weights, x.validation @ weights, x.test @ weights)


# --------------------------------------------------------------------------------------------------
# 4. The MLP probe


def mlp_probe(x: Splits, y: Splits, linear: Splits) -> Tensor:
    """One hidden layer, added to the `linear` probe's predictions. Gives the test rows'."""
    # The MLP learns only the linear probe's residual. On its own, gradient descent misses the
    # low-variance directions of x, and would report as absent what the linear probe can read.
    residual = Splits(*(truth - prediction for truth, prediction in zip(y, linear)))

    torch.manual_seed(0)
    inputs, outputs = x.train.shape[1], y.train.shape[1]
    mlp = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, outputs))
    batch, lr = 256, 3e-3
    twenty_epochs = 20 * len(x.train) // batch
    steps = min(max(twenty_epochs, 1000), 10_000)
    optimizer = torch.optim.AdamW(mlp.parameters(), lr, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.1)

    # Early stopping: keep the moment that does best on the validation rows. We start from the
    # linear probe's own error, so the MLP is used only if it helps.
    best_error = residual.validation.square().mean().item()
    best_prediction = linear.test
    check_every = steps // 25
    for step in range(1, steps + 1):
        rows = torch.randint(len(x.train), (batch,))
        loss = F.mse_loss(mlp(x.train[rows]), residual.train[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % check_every == 0 or step == steps:
            with torch.no_grad():
                error = F.mse_loss(mlp(x.validation), residual.validation).item()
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
    mse = F.mse_loss(prediction, truth)
    # r is the cosine of the angle between the two, once each has lost its mean.
    centred_prediction = prediction.double() - prediction.double().mean(dim=0)
    centred_truth = truth.double() - truth.double().mean(dim=0)
    r = F.cosine_similarity(centred_prediction, centred_truth, dim=0, eps=1e-9)
    return {"mse": mse.item(), "r": r.mean().item()}


# --------------------------------------------------------------------------------------------------
# All of it, for one quantity

Result = dict[str, Any]


def fit(x: Splits, y: Splits) -> dict[str, Tensor]:
    """Both probes' predictions for the test rows."""
    if x.train.shape[1] == 0:  # a collapsed encoder: all that is left is to predict the mean
        return {"linear": torch.zeros_like(y.test), "mlp": torch.zeros_like(y.test)}
    linear = linear_probe(x, y)
    return {"linear": linear.test, "mlp": mlp_probe(x, y, linear)}


def probe(
    z: np.ndarray, untrained: np.ndarray | None, episode: np.ndarray, quantity: np.ndarray
) -> tuple[Result, Result]:
    """How well `z` and the baseline tell a quantity; and the test's predictions, for a figure."""
    # A quantity is NaN where it has no value, as when the object is out of the picture.
    known = np.isfinite(quantity).all(axis=1) & np.isfinite(z).all(axis=1)
    if untrained is not None:
        known &= np.isfinite(untrained).all(axis=1)
    count = len(np.unique(episode[known]))
    result: Result = {"episodes": count, "rows": int(known.sum())}
    if count < 3:
        return result | {"note": "too few episodes: each of the three splits needs one"}, {}
    if count < 30:
        result["note"] = f"too few episodes to trust: {count}, and a tenth are the test"

    known_rows = np.flatnonzero(known)
    splits = [known_rows[chosen] for chosen in split(episode[known])]
    y = standardise(quantity, splits)
    if y.train.shape[1] == 0:
        return result | {"note": "constant, so there is nothing to predict"}, {}

    def metrics(predictions: dict[str, Tensor]) -> Result:
        return {kind: mse_and_r(prediction, y.test) for kind, prediction in predictions.items()}

    predictions = fit(standardise(z, splits), y)
    result |= metrics(predictions)
    shown: Result = {"true": y.test, **predictions}
    if untrained is not None:
        shown["untrained"] = fit(standardise(untrained, splits), y)
        result["untrained"] = metrics(shown["untrained"])
    return result, shown


# --------------------------------------------------------------------------------------------------
# The command

Load = Callable[[], tuple[Tensor, Latents]]  # gives clips, and each frame's episode and quantities


def main() -> None:
    args = parse()
    # Either way, `arrays` has a row for each sample in z, untrained, episode and each quantity.
    if args.latents:
        arrays = latents.read(args.latents)
        out = args.out or args.latents.with_name(f"{args.latents.stem}-probe")
    else:
        arrays, out = from_checkpoint(args)

    results, shown = {}, {}
    z, untrained, episode = arrays["z"], arrays.get("untrained"), arrays["episode"]
    for name, quantity in tqdm(latents.quantities(arrays).items(), "fitting", unit="quantity"):
        results[name], shown[name] = probe(z, untrained, episode, quantity)
    if not any(shown.values()):
        name, result = next(iter(results.items()))
        cause = f"nothing can be probed ({name}: {result['note']})"
        raise cli.BadInput(f"{args.latents or args.data}: {cause}")

    out.mkdir(parents=True, exist_ok=True)
    (out / "probe.json").write_text(json.dumps(results, indent=1, allow_nan=False))
    plots.probes(results, shown, out / "probe.png")
    tables.probes(results)
    print(f"Wrote {out / 'probe.json'} and {out / 'probe.png'}")


def from_checkpoint(args: argparse.Namespace) -> tuple[Latents, Path]:
    """Encode the data with a V-JEPA and with its untrained twin. Also gives the results' folder."""
    saved = checkpoint.find(args.checkpoint, toy=args.data == "toy")
    net = model.load(saved.path)
    torch.manual_seed(0)
    untrained = model.VJEPA(net.config)
    device = devices.choose_device(args.device, small=net.config.is_toy)
    nets = {"z": net.to(device), "untrained": untrained.to(device)}

    # The data comes in pieces, and each is kept once it is encoded, so that a stopped run resumes.
    frames, resolution = net.config.frames, net.config.resolution
    pieces: list[Load]
    if args.data == "toy":
        count = args.episodes or 2000
        name = content = "toy"
        hundreds = [range(count)[first : first + 100] for first in range(0, count, 100)]
        pieces = [partial(toy.lone_objects, numbers, frames, resolution) for numbers in hundreds]
    else:
        found = episodes.listed(Path(args.data), shortest=frames)[: args.episodes or 500]
        count = len(found)
        name, content = files.unique_stem(Path(args.data)), episodes.name(found)
        pieces = [partial(episode.clips, frames, resolution) for episode in found]

    def encode_piece(load: Load) -> Latents:
        clips, truth = load()
        rows = {name: truth_by_time_step(values) for name, values in truth.items()}
        with devices.fastest_products(device):
            for name, encoder in nets.items():
                rows[name] = np.concatenate([encode(encoder, some) for some in clips.split(50)])
        return rows

    words = ["probe", name, *saved.words, *([str(count)] if args.episodes else [])]
    out = args.out or saved.path.with_name("-".join(words))
    print(f"{saved}\nProbing it on {cli.counted(count, 'episode')} of {args.data}, on {device}")
    jobs = [partial(encode_piece, load) for load in pieces]
    return latents.collect(jobs, out, identity=(checkpoint.fingerprint(net), count, content)), out


def parse() -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", default="toy", help="toy, or an HDF5 file of episodes")
    add("--latents", type=Path, help="an .npz with z, episode and quantities, from any model")
    add = parser.add_argument
    add("--checkpoint", type=Path, help="default: as for surprise.py")
    add("--episodes", type=cli.whole(1, 10**6), help="how many (default: 500, or 2000 toy clips)")
    add(
        "--out", type=Path, help="a folder for probe.json and probe.png (default: beside the input)"
    )
    devices.add_device_flag(parser)
    return parser.parse_args()


if __name__ == "__main__":
    cli.run(main)
