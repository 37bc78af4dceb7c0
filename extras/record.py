"""Record episodes in LeWorldModel's four environments, with its authors' own simulators.

    python -m extras.record tworoom --episodes 500 --out tworoom.h5       # to train on and probe
    python -m extras.record tworoom --episodes 50 --test --out test.h5    # to measure surprise

A test has each trajectory three times, with the same actions: untouched, recoloured at one step (a
visual change), and teleported at that step (a physical one). The same command resumes it.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng
from tqdm import tqdm

from common import cli
from common.cli import BadInput, optional
from common.files import differences
from data import episodes

Row = dict[str, np.ndarray]
FULL = 224  # at this resolution the pixels are those of the released data
TEST_STEPS, CHANGE = 50, 25  # a multiple of LeWM's frame skip, so that it sees the change at once


def simulator(module: str) -> Any:
    warnings.filterwarnings("ignore", "ale-py not found")  # Atari games, which nothing here plays
    return optional(f"stable_worldmodel.envs.{module}", "record")


class TwoRoom:
    """A dot heads for a target in the other room, through a door, with noisy steering."""

    steps = 100

    def __init__(self, side: int) -> None:
        self.env = simulator("two_room.env").TwoRoomEnv()
        self.expert = simulator("two_room.expert_policy").ExpertPolicy(action_noise=2.0)
        self.expert.set_env(self.env)

    def reset(self, rng: Generator) -> None:
        self.expert.set_seed(rng.integers(2**31))
        while True:  # the released data's rule, which the simulator has since dropped
            self.info = self.env.reset(seed=int(rng.integers(2**31)))[1]
            if self.env._constrain_target_by_min_steps(self.info["goal_state"]):
                return

    def policy(self, rng: Generator) -> np.ndarray:
        return self.expert.get_action(self.info)

    def step(self, action: np.ndarray) -> bool:
        _, _, arrived, _, self.info = self.env.step(action)
        return arrived

    def state(self) -> Row:
        return {"proprio": self.env.agent_position.numpy().copy()}

    def render(self) -> np.ndarray:
        return self.env.render()

    def visual(self, rng: Generator) -> None:
        self.env.variation_space["agent"]["color"].set_value(np.array([0, 0, 255], np.uint8))

    def physical(self, rng: Generator) -> None:
        x, y = (
            112 + rng.choice([-1, 1]) * rng.uniform(13, 91),
            rng.uniform(21, 203),
        )  # not in a wall
        self.env.agent_position = self.env.agent_position.new_tensor([x, y])


class PushT:
    """A disc pushes a T about. It moves at random, since the released expert is not public."""

    steps = 100

    def __init__(self, side: int) -> None:
        self.env = simulator("pusht.env").PushT()

    def reset(self, rng: Generator) -> None:
        self.env.reset(seed=int(rng.integers(2**31)))

    def policy(self, rng: Generator) -> np.ndarray:
        agent, block = self.state()["state"][:4].reshape(2, 2)
        aim = np.clip(agent + rng.uniform(-100, 100, 2), block - 100, block + 100)  # near the block
        return np.clip((aim - agent) / 100, -1, 1)

    def step(self, action: np.ndarray) -> bool:
        self.env.step(action)
        return False

    def state(self) -> Row:
        return {"state": self.env._get_obs()}

    def render(self) -> np.ndarray:
        return self.env.render()

    def visual(self, rng: Generator) -> None:
        self.env.variation_space["block"]["color"].set_value(np.array([220, 40, 40], np.uint8))

    def physical(self, rng: Generator) -> None:
        self.env._set_state(
            [*rng.uniform(50, 450, 2), *rng.uniform(100, 400, 2), *self.state()["state"][4:]]
        )


class Reacher:
    """An arm of two links, seen from above, under random torques."""

    steps = 200

    def __init__(self, side: int) -> None:
        self.env, self.side = simulator("dmcontrol.reacher").ReacherDMControlWrapper(), side
        self.env.reset(seed=0)  # builds the final model
        self.colour = self.env.env.physics.named.model.mat_rgba["self"].copy()

    def reset(self, rng: Generator) -> None:
        self.env.reset(seed=int(rng.integers(2**31)))
        self.physics = self.env.env.physics
        self.physics.named.model.mat_rgba["self"] = self.colour
        simplify(self.physics.model, self.side)

    def policy(self, rng: Generator) -> np.ndarray:
        return rng.uniform(-1, 1, 2)

    def step(self, action: np.ndarray) -> bool:
        self.env.step(action)
        return False

    def state(self) -> Row:
        return {key: self.env.info[key] for key in ("qpos", "qvel", "finger_pos")}

    def render(self) -> np.ndarray:
        return self.env.render(self.side, self.side)

    def visual(self, rng: Generator) -> None:
        self.physics.named.model.mat_rgba["self"] = [0.2, 0.9, 0.3, 1]

    def physical(self, rng: Generator) -> None:
        self.env.set_state(
            rng.uniform(-1, 1, 2) * np.radians([180, 160]), self.physics.data.qvel.copy()
        )


class Cube:
    """A robot arm picks up a cube and puts it down, by OGBench's scripted plan."""

    steps = 200

    def __init__(self, side: int) -> None:
        options = dict(mode="data_collection", visualize_info=False, terminate_at_goal=False)
        self.env, self.side = (
            simulator("ogbench.cube_env").CubeEnv(height=side, width=side, **options),
            side,
        )
        oracles = optional("ogbench.manipspace.oracles.plan.cube_plan", "record")
        self.expert = oracles.CubePlanOracle(env=self.env, noise=0.1, noise_smoothing=0.5)

    def reset(self, rng: Generator) -> None:
        # This simulator ignores its seed, so each of its sources of chance is set by hand.
        np.random.seed(seed := int(rng.integers(2**31)))
        self.env.np_random = default_rng(seed)
        self.env.variation_space.seed(seed)
        names = ("start_position", "start_yaw", "goal_position", "goal_yaw")
        values = {f"cube.{name}": self.env.variation_space["cube"][name].sample() for name in names}
        self.info = self.env.reset(options={"variation_values": values})[1]
        self.expert.reset(None, self.info)
        simplify(self.env.model, self.side)

    def policy(self, rng: Generator) -> np.ndarray:
        action = np.clip(self.expert.select_action(None, self.info), -1, 1)
        if self.expert.done:
            self.expert.reset(*self.env.set_new_target(p_stack=0))
        return action

    def step(self, action: np.ndarray) -> bool:
        self.info = self.env.step(action)[-1]
        return False

    def state(self) -> Row:
        info = {key.replace("/", "_"): value for key, value in self.env.compute_ob_info().items()}
        return {key: info[key] for key, _ in episodes.QUANTITIES["cube"].values()}

    def render(self) -> np.ndarray:
        return self.env.render()

    def visual(self, rng: Generator) -> None:
        self.env.model.geom_rgba[self.env._cube_geom_ids_list[0], :3] = [0.2, 0.9, 0.3]

    def physical(self, rng: Generator) -> None:
        qpos, qvel = self.env.data.qpos.copy(), self.env.data.qvel.copy()
        qpos[-7:-4], qvel[-6:] = [rng.uniform(0.3, 0.55), rng.uniform(-0.3, 0.3), 0.02], 0
        self.env.set_state(qpos, qvel)


def simplify(model: Any, side: int) -> None:
    """On a CPU, shadows and reflections take most of MuJoCo's time. Small frames go without."""
    if side < FULL:
        model.light_castshadow[:], model.mat_reflectance[:] = 0, 0


World = TwoRoom | PushT | Reacher | Cube
WORLDS: dict[str, type[World]] = {
    "tworoom": TwoRoom,
    "pusht": PushT,
    "reacher": Reacher,
    "cube": Cube,
}


def episode(world: World, rng: Generator, steps: int, may_end: bool) -> list[Row]:
    world.reset(rng)
    rows: list[Row] = []
    ended = False
    while len(rows) <= steps:
        rows.append(
            world.state() | {"pixels": world.render(), "action": world.policy(rng).astype("f4")}
        )
        if ended and may_end:
            break
        ended = world.step(rows[-1]["action"])
    rows[-1]["action"] = rows[-1]["action"] * np.nan  # as in the released files
    return rows


def trial(world: World, seed: list[int]) -> list[list[Row]]:
    """An episode, and two replays of its actions in which something happens at step CHANGE."""
    versions = [untouched := episode(world, default_rng(seed), TEST_STEPS, may_end=False)]
    for perturb in (world.visual, world.physical):
        world.reset(rng := default_rng(seed))
        versions.append(rows := untouched[:CHANGE])
        for step, (before, now) in enumerate(zip(untouched, untouched[1:]), 1):
            world.step(before["action"])
            if step == CHANGE:
                perturb(rng)
            if step >= CHANGE:
                rows.append(now | world.state() | {"pixels": world.render()})
    return [
        [row | {"perturbation": np.array(i)} for row in rows] for i, rows in enumerate(versions)
    ]


def append(file: Any, recorded: list[list[Row]], side: int) -> None:
    """Add episodes to the file. `ep_len` grows last, and rows beyond it are written over."""
    lengths = file["ep_len"][:] if "ep_len" in file else np.zeros(0, "i4")
    rows, new = [row for one in recorded for row in one], np.array(list(map(len, recorded)), "i4")
    columns = {key: (lengths.sum(), np.stack([row[key] for row in rows])) for key in rows[0]}
    columns["pixels"] = lengths.sum(), episodes.shrink(columns["pixels"][1], side).numpy()
    columns |= {
        "ep_offset": (len(lengths), lengths.sum() + new.cumsum() - new),
        "ep_len": (len(lengths), new),
    }
    for key, (at, values) in columns.items():
        if key not in file:
            shape = values.shape[1:]
            blosc = optional("hdf5plugin", "record").Blosc("lz4") if key == "pixels" else {}
            layout = dict(maxshape=(None, *shape), chunks=(episodes.CHUNK, *shape))
            file.create_dataset(key, (0, *shape), values.dtype, **layout, **blosc)
        file[key].resize(at + len(values), axis=0)
        file[key][at:] = values
    file.flush()


def record(args: argparse.Namespace, file: Any) -> None:
    settings = {
        "world": args.world,
        "test": args.test,
        "seed": args.seed,
        "resolution": args.resolution,
    }
    if len(file) and (changed := differences(dict(file.attrs), settings)):
        raise BadInput(f"{args.out}: holds other episodes ({changed}); use another --out")
    file.attrs.update(settings)
    done = len(file.get("ep_len", [])) // (3 if args.test else 1)
    if done >= args.episodes:
        return
    world = WORLDS[args.world](args.resolution)
    for i in tqdm(range(done, args.episodes), initial=done, total=args.episodes, unit="episode"):
        seed = [args.seed, args.test, i]
        new = (
            trial(world, seed)
            if args.test
            else [episode(world, default_rng(seed), world.steps, True)]
        )
        append(file, new, args.resolution)


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("world", choices=WORLDS)
    add("--episodes", type=cli.whole(1), default=100, help="with --test, this many of each kind")
    add("--test", action="store_true", help="record the surprise test")
    add("--resolution", type=cli.whole(16, FULL), default=FULL, help="below 224, without shadows")
    add("--seed", type=cli.whole(0), default=0)
    add("--out", type=Path, help="default: runs/lewm/WORLD.h5, or WORLD-test.h5")
    args = parser.parse_args()
    args.out = args.out or Path("runs/lewm", f"{args.world}{'-test' * args.test}.h5")
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # needs no screen
    optional("hdf5plugin", "record")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    try:
        file = optional("h5py", "record").File(args.out, "a")
    except OSError as error:
        raise BadInput(f"{args.out}: in use, damaged or not HDF5; use another --out") from error
    with file:
        record(args, file)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    cli.run(main)
