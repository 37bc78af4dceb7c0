"""Micro-batches of clips, prefetched by worker processes."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from common import devices
from common.cli import BadInput, one_line
from common.workers import Workers
from data.clips import Episodes, Key, Skipped, Source, Videos


class Part(NamedTuple):
    """Where a micro-batch lies in the whole batch: some rows of one group."""

    group: int
    rows: slice

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


def split(batch: int, largest: int, group: int) -> list[Part]:
    """Cut this process's share of a batch into equal micro-batches, each within one group."""
    processes = devices.WORLD_SIZE
    share, left = divmod(batch, processes)
    if left:
        nearest = " or ".join(str(n * processes) for n in (share, share + 1) if n)
        cause = f"{processes} processes cannot share a batch of {batch}"
        raise BadInput(f"{cause}; use --batch {nearest}")
    size = max(n for n in range(1, min(largest, group) + 1) if math.gcd(share, group) % n == 0)
    firsts = range(devices.RANK * share, (devices.RANK + 1) * share, size)
    return [Part(first // group, slice(first % group, first % group + size)) for first in firsts]


def micro_batch(source: Source, item: tuple[Key, slice]) -> tuple[Tensor, Skipped]:
    """Some rows of a group of clips, and the files that were skipped on the way."""
    skipped: Skipped = {}
    clips = source.clips(*item, skipped)
    if get_worker_info():
        try:
            clips.share_memory_()  # left to the queue, a full /dev/shm would hang and not fail
        except RuntimeError as error:
            cause = f"a worker could not hand over its clips ({one_line(error)})"
            raise BadInput(f"{cause}; lower --workers, or give /dev/shm more room") from error
    return clips, skipped


class Loader:
    """This process's clips, in order: each of its parts of each step's batch."""

    def __init__(
        self,
        source: Source,
        seed: int,
        parts: list[Part],
        device: torch.device,
        workers: int | None,
    ) -> None:
        self.source, self.seed, self.parts, self.device = source, seed, parts, device
        self.skipped: Skipped = {}
        if isinstance(source, Episodes):  # they are in memory, and each worker would hold a copy
            workers = 0
        elif workers is None:  # on a CPU, toy clips are too cheap to be worth another process
            worthwhile = device.type != "cpu" or isinstance(source, Videos)
            workers = min(devices.cores(), 12) if worthwhile else 0
        self.workers = workers

    def start(self, steps: range) -> None:
        if isinstance(self.source, Episodes) and steps:
            self.source.pools.load(steps.start)  # now, while a signal still stops the run at once
        items = (
            ((self.seed, step, part.group), part.rows) for step in steps for part in self.parts
        )
        make = partial(micro_batch, self.source)
        self.coming = Workers(make, items, self.workers, pin=self.device.type == "cuda")

    def __next__(self) -> Tensor:
        clips, skipped = next(self.coming)
        self.skipped |= skipped
        return clips.to(self.device, non_blocking=self.device.type == "cuda")

    def close(self) -> None:
        self.coming.close()
