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
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng
from tqdm import tqdm

from common import cli, devices
from common.cli import BadInput, optional
from common.files import differences
from common.workers import Workers
from data import episodes

Row = dict[str, np.ndarray]  # of one step
Columns = dict[str, np.ndarray]  # of all steps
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
        x = 112 + rng.choice([-1, 1]) * rng.uniform(13, 91)  # not in the wall
        y = rng.uniform(21, 203)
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
        if self.side < FULL:
            without_shadows(self.physics.model)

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
        self.env = simulator("ogbench.cube_env").CubeEnv(height=side, width=side, **options)
        self.env.reset()  # builds the model
        self.env.mark_dirty = lambda: None  # or every reset would build the same model again
        if side < FULL:
            without_shadows(self.env.model)
            coarsen_meshes(self.env.model, cell=0.4 / side)
            self.env._initialize_renderer()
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


def without_shadows(model: Any) -> None:
    """On a CPU, shadows and reflections take most of MuJoCo's time. Small frames go without."""
    model.light_castshadow[:] = 0
    model.mat_reflectance[:] = 0


def coarsen_meshes(model: Any, cell: float) -> None:
    """Merge the vertices in each cube of `cell` metres, which is about half a pixel.

    The robot has 185,000 triangles, far more than a small frame has pixels. Only the drawing
    changes, since MuJoCo's contacts use the vertices and not the triangles.
    """
    for mesh in range(model.nmesh):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        rows = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
        _, firsts, cells = np.unique(
            vertices // cell, return_index=True, return_inverse=True, axis=0
        )
        a, b, c = firsts[cells.ravel()][model.mesh_face[rows]].T  # each triangle's new corners
        kept = (a != b) & (b != c) & (c != a)
        model.mesh_face[rows] = np.column_stack([a, b, c])
        for table in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
            table[rows][: kept.sum()] = table[rows][kept]
        model.mesh_facenum[mesh] = kept.sum()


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
        row = world.state() | {"pixels": world.render()}
        row["action"] = world.policy(rng).astype(np.float32)
        rows.append(row)
        if ended and may_end:
            break
        ended = world.step(row["action"])
    rows[-1]["action"] = rows[-1]["action"] * np.nan  # as in the released files
    return rows


def trial(world: World, seed: list[int]) -> list[list[Row]]:
    """An episode, and two replays of its actions in which something happens at step CHANGE."""
    untouched = episode(world, default_rng(seed), TEST_STEPS, may_end=False)
    versions = [untouched]
    for perturb in (world.visual, world.physical):
        rng = default_rng(seed)
        world.reset(rng)
        rows = untouched[:CHANGE]
        for step in range(1, len(untouched)):
            world.step(untouched[step - 1]["action"])
            if step == CHANGE:
                perturb(rng)
            if step >= CHANGE:
                rows.append(untouched[step] | world.state() | {"pixels": world.render()})
        versions.append(rows)
    return [
        [row | {"perturbation": np.array(i)} for row in rows] for i, rows in enumerate(versions)
    ]


class Recorder:
    """Makes episodes or trials. Each depends on its number and the seed, whoever makes it."""

    def __init__(self, kind: type[World], side: int, seed: int, test: bool) -> None:
        self.kind, self.side, self.seed, self.test = kind, side, seed, test

    @cached_property  # each worker process makes a simulator of its own
    def world(self) -> World:
        return self.kind(self.side)

    def make(self, number: int) -> Columns:
        world = self.world
        seed = [self.seed, self.test, number]
        if self.test:
            recorded = trial(world, seed)
        else:
            recorded = [episode(world, default_rng(seed), world.steps, may_end=True)]
        rows = [row for one in recorded for row in one]
        columns = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        columns["pixels"] = episodes.shrink(columns["pixels"], self.side).numpy()
        return columns | {"ep_len": np.array([len(one) for one in recorded], np.int32)}


def append(file: Any, columns: Columns) -> None:
    """Add episodes to the file. `ep_len` grows last, and rows beyond it are written over."""

    def write(key: str, start: int, values: np.ndarray) -> None:
        if key not in file:
            shape = values.shape[1:]
            blosc = optional("hdf5plugin", "record").Blosc("lz4") if key == "pixels" else {}
            layout = dict(maxshape=(None, *shape), chunks=(episodes.CHUNK, *shape))
            file.create_dataset(key, (0, *shape), values.dtype, **layout, **blosc)
        file[key].resize(start + len(values), axis=0)
        file[key][start:] = values

    before = file["ep_len"][:] if "ep_len" in file else np.zeros(0, np.int32)
    lengths = columns.pop("ep_len")
    for key, values in columns.items():
        write(key, before.sum(), values)
    write("ep_offset", len(before), before.sum() + lengths.cumsum() - lengths)
    write("ep_len", len(before), lengths)
    file.flush()


def record(args: argparse.Namespace, file: Any) -> None:
    settings = {key: getattr(args, key) for key in ("world", "test", "seed", "resolution")}
    if len(file) and (changed := differences(dict(file.attrs), settings)):
        raise BadInput(f"{args.out}: holds other episodes ({changed}); use another --out")
    file.attrs.update(settings)
    done = len(file.get("ep_len", [])) // (3 if args.test else 1)
    wanted = range(done, args.episodes)
    recorder = Recorder(WORLDS[args.world], args.resolution, args.seed, args.test)
    workers = min(args.workers or devices.cores(), len(wanted), 16)
    with closing(Workers(recorder.make, wanted, workers)) as recordings:
        for columns in tqdm(recordings, initial=done, total=args.episodes, unit="episode"):
            append(file, columns)


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("world", choices=WORLDS)
    add("--episodes", type=cli.whole(1), default=100, help="with --test, this many of each kind")
    add("--test", action="store_true", help="record the surprise test")
    add("--resolution", type=cli.whole(16, FULL), default=FULL, help="below 224, drawn more simply")
    add("--seed", type=cli.whole(0), default=0, help="another seed gives other episodes")
    add("--out", type=Path, help="default: runs/lewm/WORLD.h5, or WORLD-test.h5")
    add("--workers", type=cli.whole(1, 16), help="simulators (default: one a core, up to 16)")
    args = parser.parse_args()
    args.out = args.out or Path("runs/lewm", f"{args.world}{'-test' * args.test}.h5")
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # needs no screen
        os.environ.setdefault("LP_NUM_THREADS", "0")  # each process draws with its own core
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
