"""The processes that torchrun starts, and what they tell one another. Plain python is a team of one."""

import atexit
import os
import sys
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from common.cli import BadInput

T = TypeVar("T")
RANK, COUNT = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FIRST = RANK == 0  # the one that prints, and writes files


def join(patience: timedelta = timedelta(days=1)) -> torch.device:
    """Meet the other processes, and take a device. One may keep the rest waiting, as it downloads."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise BadInput("there are more processes than GPUs; use torchrun --nproc-per-node gpu")
        torch.cuda.set_device(device)
    elif COUNT > 1:
        device = torch.device("cpu")  # Apple's GPU cannot be shared
    if COUNT > 1:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=patience)
        atexit.register(dist.destroy_process_group)
    return device


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks. It waits for all of them."""
    values: list[Any] = [value] * COUNT
    if COUNT > 1:
        dist.all_gather_object(values, value)
    return values


def say(text: str) -> None:
    if FIRST:
        print(text, flush=True)


def leave(reason: str) -> NoReturn:
    """Fail together. torchrun would kill the first process, in mid-write, as soon as another had left."""
    gather(None)
    sys.exit(reason if FIRST else 1)
