"""Record episodes in LeWorldModel's four environments, with its authors' own simulators.

    python -m extras.record tworoom --episodes 500 --out tworoom.h5       # to train on and probe
    python -m extras.record tworoom --episodes 50 --test --out test.h5    # to measure surprise

A test has each trajectory three times, with the same actions: untouched, recoloured at one step (a
visual change), and teleported at that step (a physical one). The same command resumes it.
"""

import os
import sys
import warnings
from argparse import Namespace
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.random import Generator, default_rng
from tqdm import tqdm

from common import cli, devices
from common.cli import BadInput, optional
from common.workers import in_workers
from data import episodes

Arrays = dict[str, ndarray]  # by the name of their column: of one step, or of many
FULL = 224  # at this resolution the pixels are those of the released data
TEST_STEPS = 50
CHANGE = 25  # a multiple of LeWM's frame skip, so that it sees the change at once
GREEN = [0.2, 0.9, 0.3, 1]


# --------------------------------------------------------------------------------------------------
# The four worlds


class World:
    """What the four share. Each adds a `policy`, the true `state`, and the two changes."""

    env: Any
    steps = 100
    may_end = False  # before that, when its task is solved

    def reset(self, rng: Generator) -> None:
        self.env.reset(seed=new_seed(rng))

    def step(self, action: ndarray) -> bool:
        """Act, and say whether the episode is over."""
        _, _, solved, _, self.info = self.env.step(action)
        return self.may_end and solved

    def render(self) -> ndarray:
        return self.env.render()


class TwoRoom(World):
    """A dot heads for a target in the other room, through a door, with noisy steering."""

    may_end = True

    def __init__(self, side: int) -> None:
        self.env = simulator("two_room.env").TwoRoomEnv()
        self.expert = simulator("two_room.expert_policy").ExpertPolicy(action_noise=2.0)
        self.expert.set_env(self.env)

    def reset(self, rng: Generator) -> None:
        self.expert.set_seed(new_seed(rng))
        while True:  # the released data's rule, which the simulator has since dropped
            _, self.info = self.env.reset(seed=new_seed(rng))
            if self.env._constrain_target_by_min_steps(self.info["goal_state"]):
                return

    def policy(self, rng: Generator) -> ndarray:
        return self.expert.get_action(self.info)

    def state(self) -> Arrays:
        return {"proprio": self.env.agent_position.numpy().copy()}

    def visual(self) -> None:
        self.env.variation_space["agent"]["color"].set_value(np.array([0, 0, 255], np.uint8))

    def physical(self, rng: Generator) -> None:
        x = 112 + rng.choice([-1, 1]) * rng.uniform(13, 91)  # not in the wall
        y = rng.uniform(21, 203)
        self.env.agent_position = self.env.agent_position.new_tensor([x, y])


class PushT(World):
    """A disc pushes a T about. It moves at random, since the released expert is not public."""

    def __init__(self, side: int) -> None:
        self.env = simulator("pusht.env").PushT()

    def policy(self, rng: Generator) -> ndarray:
        agent, block = self.env._get_obs()[:4].reshape(2, 2)
        aim = np.clip(agent + rng.uniform(-100, 100, 2), block - 100, block + 100)  # near the block
        return np.clip((aim - agent) / 100, -1, 1)

    def state(self) -> Arrays:
        return {"state": self.env._get_obs()}

    def visual(self) -> None:
        self.env.variation_space["block"]["color"].set_value(np.array([220, 40, 40], np.uint8))

    def physical(self, rng: Generator) -> None:
        state = self.env._get_obs()
        state[:2] = rng.uniform(50, 450, 2)  # the agent
        state[2:4] = rng.uniform(100, 400, 2)  # the block
        self.env._set_state(state)


class Reacher(World):
    """An arm of two links, seen from above, under random torques."""

    steps = 200

    def __init__(self, side: int) -> None:
        self.side = side
        self.env = simulator("dmcontrol.reacher").ReacherDMControlWrapper()
        self.env.reset(seed=0)  # builds the final model
        self.colour = self.env.env.physics.named.model.mat_rgba["self"].copy()

    def reset(self, rng: Generator) -> None:
        super().reset(rng)
        self.physics = self.env.env.physics
        self.physics.named.model.mat_rgba["self"] = self.colour
        if self.side < FULL:
            without_shadows(self.physics.model)

    def policy(self, rng: Generator) -> ndarray:
        return rng.uniform(-1, 1, 2)

    def state(self) -> Arrays:
        return {key: self.env.info[key] for key in ("qpos", "qvel", "finger_pos")}

    def render(self) -> ndarray:
        return self.env.render(self.side, self.side)

    def visual(self) -> None:
        self.physics.named.model.mat_rgba["self"] = GREEN

    def physical(self, rng: Generator) -> None:
        angles = rng.uniform(-1, 1, 2) * np.radians([180, 160])
        self.env.set_state(angles, self.physics.data.qvel.copy())


class Cube(World):
    """A robot arm picks up a cube and puts it down, by OGBench's scripted plan."""

    steps = 200

    def __init__(self, side: int) -> None:
        self.env = env = simulator("ogbench.cube_env").CubeEnv(
            height=side,
            width=side,
            mode="data_collection",
            visualize_info=False,
            terminate_at_goal=False,
        )
        env.reset()  # builds the model
        env.mark_dirty = lambda: None  # or every reset would build the same model again
        if side < FULL:
            without_shadows(env.model)
            coarsen_meshes(env.model, cell=0.4 / side)
            env._initialize_renderer()
        oracles = optional("ogbench.manipspace.oracles.plan.cube_plan", "record")
        self.expert = oracles.CubePlanOracle(env=env, noise=0.1, noise_smoothing=0.5)

    def reset(self, rng: Generator) -> None:
        # This simulator ignores its seed, so each of its sources of chance is set by hand.
        seed = new_seed(rng)
        np.random.seed(seed)
        self.env.np_random = default_rng(seed)
        self.env.variation_space.seed(seed)
        names = ("start_position", "start_yaw", "goal_position", "goal_yaw")
        values = {f"cube.{name}": self.env.variation_space["cube"][name].sample() for name in names}
        _, self.info = self.env.reset(options={"variation_values": values})
        self.expert.reset(None, self.info)

    def policy(self, rng: Generator) -> ndarray:
        action = self.expert.select_action(None, self.info)
        if self.expert.done:
            self.expert.reset(*self.env.set_new_target(p_stack=0))
        return action.clip(-1, 1)

    def state(self) -> Arrays:
        info = {key.replace("/", "_"): value for key, value in self.env.compute_ob_info().items()}
        return {key: info[key] for key in episodes.QUANTITIES["cube"].values()}

    def visual(self) -> None:
        self.env.model.geom_rgba[self.env._cube_geom_ids_list[0]] = GREEN

    def physical(self, rng: Generator) -> None:
        data = self.env.data  # the cube's coordinates come last
        data.qpos[-7:-4] = rng.uniform(0.3, 0.55), rng.uniform(-0.3, 0.3), 0.02
        data.qvel[-6:] = 0
        self.env.set_state(data.qpos, data.qvel)


WORLDS = {"tworoom": TwoRoom, "pusht": PushT, "reacher": Reacher, "cube": Cube}


def simulator(module: str) -> Any:
    warnings.filterwarnings("ignore", "ale-py not found")  # Atari games, which nothing here plays
    return optional(f"stable_worldmodel.envs.{module}", "record")


def new_seed(rng: Generator) -> int:
    return int(rng.integers(2**31))


def without_shadows(model: Any) -> None:
    """On a CPU, shadows and reflections take most of MuJoCo's time. Small frames go without."""
    model.light_castshadow = 0
    model.mat_reflectance = 0


def coarsen_meshes(model: Any, cell: float) -> None:
    """Merge the vertices in each cube of `cell` metres, which is about half a pixel.

    The robot has 185,000 triangles, far more than a small frame has pixels. Only the drawing
    changes, since MuJoCo's contacts use the vertices and not the triangles.
    """
    for mesh, start in enumerate(model.mesh_faceadr):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        faces = model.mesh_face[start:][: model.mesh_facenum[mesh]]
        _, firsts, cells = np.unique(
            vertices // cell, return_index=True, return_inverse=True, axis=0
        )
        faces[:] = firsts[cells.ravel()][faces]  # each corner moves to the first vertex in its cell
        a, b, c = faces.T
        [kept] = np.nonzero((a != b) & (b != c) & (c != a))
        for table in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
            table[start : start + len(kept)] = table[start + kept]
        model.mesh_facenum[mesh] = len(kept)


# --------------------------------------------------------------------------------------------------
# Recording


def observe(world: Any) -> Arrays:
    return world.state() | {"pixels": world.render()}


def play(world: Any, rng: Generator, test: bool) -> list[Arrays]:
    """One episode, as a row for each step. A test's has a fixed length."""
    world.reset(rng)
    rows = []
    done = False
    for _ in range(1 + (TEST_STEPS if test else world.steps)):
        row = observe(world) | {"action": world.policy(rng).astype(np.float32)}
        rows.append(row)
        if done and not test:
            break
        done = world.step(row["action"])
    return rows


def replay(world: Any, rng: Generator, untouched: list[Arrays], teleport: bool) -> list[Arrays]:
    """The same start and the same actions, but something happens at step CHANGE."""
    world.reset(rng)
    rows = untouched[:CHANGE]
    for row in rows:
        world.step(row["action"])
    if teleport:
        world.physical(rng)
    else:
        world.visual()
    for row in untouched[CHANGE:]:
        rows.append(row | observe(world))
        world.step(row["action"])
    return rows


@cache  # each worker process builds its simulator once
def build(kind: Any, side: int) -> World:
    return kind(side)


def record(kind: Any, args: Namespace, number: int) -> Arrays:
    """An episode, or a test's three. They depend on the seed and the number alone."""
    world = build(kind, args.resolution)
    seed = [args.seed, args.test, number]
    rows = play(world, default_rng(seed), args.test)
    length = len(rows)
    if args.test:
        visual = replay(world, default_rng(seed), rows, teleport=False)
        physical = replay(world, default_rng(seed), rows, teleport=True)
        rows += visual + physical

    columns = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    columns["pixels"] = episodes.shrink(columns["pixels"], args.resolution).numpy()
    columns["action"][length - 1 :: length] = np.nan  # each episode's last, as in the release
    if args.test:
        columns["perturbation"] = np.arange(3).repeat(length)
    return columns | {"ep_len": np.full(len(rows) // length, length, np.int32)}


def append(file: Any, columns: Arrays) -> None:
    """Add episodes to the file. `ep_len` grows last, and rows beyond it are written over."""
    before = file.get("ep_len", [])[:]
    steps = int(sum(before))
    lengths = columns.pop("ep_len")
    columns |= {"ep_offset": steps + lengths.cumsum() - lengths, "ep_len": lengths}
    for key, values in columns.items():
        if key not in file:
            shape = values.shape[1:]
            blosc = optional("hdf5plugin", "record").Blosc("lz4") if key == "pixels" else {}
            chunks = (episodes.CHUNK, *shape)
            file.create_dataset(key, data=values, maxshape=(None, *shape), chunks=chunks, **blosc)
            continue
        start = len(before) if key.startswith("ep_") else steps
        file[key].resize(start + len(values), axis=0)
        file[key][start:] = values
    file.flush()


def begins_with(file: Any, columns: Arrays) -> bool:
    return all(
        key in file and np.array_equal(file[key][: len(values)], values, equal_nan=True)
        for key, values in columns.items()
    )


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
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # needs no screen
        os.environ.setdefault("LP_NUM_THREADS", "0")  # each process draws with its own core

    out = args.out or Path("runs/lewm", args.world + ("-test.h5" if args.test else ".h5"))
    out.parent.mkdir(parents=True, exist_ok=True)
    optional("hdf5plugin", "record")
    try:
        file = optional("h5py", "record").File(out, "a")
    except OSError as error:
        raise BadInput(f"{out}: in use, damaged or not HDF5; use another --out") from error

    # To resume, make the file's first episode again. Other flags or other code would change it.
    done = len(file.get("ep_len", [])) // (3 if args.test else 1)
    numbers = [0, *range(max(done, 1), args.episodes)]
    count = min(args.workers or devices.cores(), len(numbers), 16)
    job = partial(record, WORLDS[args.world], args)
    with file, closing(in_workers(job, numbers, count)) as recorded:
        for number in tqdm(numbers, unit="episode"):
            columns = next(recorded)
            if number > 0 or len(file) == 0:
                append(file, columns)
            elif not begins_with(file, columns):
                raise BadInput(
                    f"{out}: holds other episodes, made with other flags or other code; "
                    "use another --out"
                )
    print(f"Wrote {out}")


if __name__ == "__main__":
    cli.run(main)
