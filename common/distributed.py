"""The processes that torchrun starts, and what they tell one another. Plain python starts one."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from common import cli

T = TypeVar("T")
RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
IS_MAIN = RANK == 0  # the main process is the one that prints, and writes files


def join(device: torch.device, timeout: timedelta = timedelta(days=1)) -> None:
    """Meet the other processes. One may keep the rest waiting for long, as it downloads."""
    if WORLD_SIZE > 1 and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timeout)
        atexit.register(dist.destroy_process_group)


@contextmanager
def communicating() -> Iterator[None]:
    """Around code that waits for other processes. torch reports a dead one as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if WORLD_SIZE == 1 or cli.is_out_of_memory(error):
            raise
        cause = f"lost another process, or failed beside it ({cli.one_line(error)})"
        raise cli.BadInput(f"{cause}; start all of them again to resume") from error


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks. It waits for all of them."""
    values: list[Any] = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        with communicating():
            dist.all_gather_object(values, value)
    return values


def from_main(value: T) -> T:
    """The main process's value."""
    return gather(value)[0]


def print_main(text: str) -> None:
    if IS_MAIN:
        with tqdm.external_write_mode():  # above a progress bar, and not after it
            print(text, flush=True)


def fail_together(error: Exception) -> NoReturn:
    """For an error that all processes have. The main one finishes writing, and tells of it."""
    gather(None)
    if IS_MAIN:
        raise error
    try:
        gather(None)  # this ends when the main process has spoken and left
    finally:
        cli.fail("")
