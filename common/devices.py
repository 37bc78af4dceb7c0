"""Where the work runs: torchrun's processes, the device and its memory, threads and signals."""

import argparse
import atexit
import functools
import os
import signal
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from common import cli
from common.cli import BadInput, Stopped

T = TypeVar("T")

# --------------------------------------------------------------------------------------------------
# The processes that torchrun starts

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
DISTRIBUTED = WORLD_SIZE > 1 or dist.is_torchelastic_launched()  # one card runs what many would
IS_MAIN = RANK == 0  # the main process is the one that prints, and writes files


def join(device: torch.device, timeout: timedelta = timedelta(days=1)) -> None:
    """Meet the other processes. One may keep the rest waiting for long, as it downloads."""
    if DISTRIBUTED and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timeout)
        atexit.register(dist.destroy_process_group)


def communicating() -> AbstractContextManager[None]:
    """Around code that waits for other processes, and so fails if one of them has died."""
    line = "lost another process; start all of them again to resume"
    return cli.explained("gloo/transport|remote process exited", line)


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


# --------------------------------------------------------------------------------------------------
# The device and the precision

DRIVER = Path("/proc/driver/nvidia/version")  # it is there wherever Linux drives an NVIDIA card


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    default = "a GPU if there is one, but the CPU for a toy on a Mac"
    parser.add_argument("--device", help=f"cpu, cuda, cuda:N or mps (default: {default})")


def choose_device(name: str | torch.device | None, small: bool) -> torch.device:
    """The device of that name, or the best one here. `small` says that the model is a toy."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    kinds = ["cpu", gpu.type] if gpu else ["cpu"]
    kind, _, number = str(name).partition(":")
    # To hide the cards, or to install the torch for CPUs, is to ask for the CPU too.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not gpu and kind != "cpu" and DRIVER.exists() and torch.version.cuda and not hidden:
        raise BadInput(
            "torch cannot use this NVIDIA card; update the driver, install the torch that "
            "pytorch.org lists for it, or ask for --device cpu"
        )
    if name is None:
        # A toy's step is too small for Apple's GPU, and several processes cannot share that GPU.
        unsuitable = kinds[-1] == "mps" and (small or WORLD_SIZE > 1)
        kind = "cpu" if unsuitable else kinds[-1]
    if kind not in kinds:
        raise BadInput(f"--device {name}: not on this machine; use {' or '.join(kinds)}")
    if kind != "cuda":
        # malloc gives freed memory back to the system, and the page faults of fetching it again
        # take a seventh of a toy's time. It keeps up to twice the largest block that it has freed.
        torch.empty(30 * 2**20, dtype=torch.uint8)
        return torch.device(kind)

    number = os.environ.get("LOCAL_RANK", number or "0")  # under torchrun, a card for each process
    if number not in map(str, range(torch.cuda.device_count())):
        raise BadInput(
            f"there is no GPU number {number}; "
            "choose another --device, or use torchrun --nproc-per-node gpu"
        )
    torch.cuda.set_device(int(number))
    # cuDNN's attention plans again for each new length of sequence, and masks have a hundred.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(f"cuda:{number}")


def training_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it: emulated, it is slower than float32.

    Apple's GPU has it, but wrong gradients have been reported there (torch's issue 181936).
    """
    if name:
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Matrix products in `dtype`. Weights and sums stay in float32."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


# --------------------------------------------------------------------------------------------------
# Memory


def capacity(device: torch.device) -> float:
    """The bytes that training may use. A CPU gains nothing from more than a few clips at once."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else 24e9


def fit_in_memory(
    net: nn.Module,
    activations: float,
    device: torch.device,
    dtype: torch.dtype,
    checkpointing: bool | None,
) -> tuple[int, bool]:
    """How many clips of so many activations fit. It also chooses checkpointing, if given None."""
    # A weight takes 4 bytes. One that learns has a gradient, AdamW's two moments and a copy in
    # bfloat16 too. CUDA itself and the gaps between tensors get an eighth of the smallest card.
    weights = sum(p.numel() * (18 if p.requires_grad else 4) for p in net.parameters())
    free_bytes = 7 / 8 * min(gather(capacity(device))) - weights

    # For the backward pass a block keeps about 30 numbers for each channel of each token. Apple's
    # GPU also keeps the weights of attention, which are several times as many.
    bytes_per_clip = (120 if device.type == "mps" else 30) * dtype.itemsize * activations
    if checkpointing is None:
        checkpointing = free_bytes < 4 * bytes_per_clip  # under 4 clips leave a GPU partly idle
    if checkpointing:  # then it keeps every block's input, and all of only one block
        bytes_per_clip /= 8
    return max(1, int(free_bytes / bytes_per_clip)), checkpointing


def peak_memory(device: torch.device) -> float | None:
    """The most gigabytes that tensors have taken on a CUDA card."""
    return torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else None


def cores() -> int:
    """This process's share of the cores that the job was given."""
    given = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (given or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


# --------------------------------------------------------------------------------------------------
# Speed


def can_compile(device: torch.device) -> bool:
    """torch.compile needs a C++ compiler, and calls its support of Apple's GPU incomplete."""
    # Under DDP, torch cuts compiled code up, to send gradients early. A block is small enough.
    with suppress(AttributeError):  # the setting is private
        torch._dynamo.config.optimize_ddp = False
    try:
        return device.type != "mps" and bool(
            torch.compile(torch.cos)(torch.zeros(1, device=device))
        )
    except RuntimeError:
        return False


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made in a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


# On some AMD processors, torch's own float32 matrix product runs at half the speed of the oneDNN
# library that comes with it. On others it is the faster one. So we time both, once.


def fastest_products(device: torch.device) -> AbstractContextManager[Any]:
    """Within this, linear layers use oneDNN if it wins here. It computes no gradients."""
    return OneDNN() if device.type == "cpu" and onednn_wins() else nullcontext()


class OneDNN(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not torch.is_autocast_enabled("cpu"):
            func = onednn_linear
        return func(*args, **(kwargs or {}))


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@functools.cache
def onednn_wins() -> bool:
    x = torch.ones(512, 512)
    try:
        onednn = min(timeit.repeat(lambda: onednn_linear(x, x), number=1, repeat=8))
    except (AttributeError, RuntimeError):  # the call is private, and some builds lack it
        return False
    return 1.2 * onednn < min(timeit.repeat(lambda: F.linear(x, x), number=1, repeat=8))


# --------------------------------------------------------------------------------------------------
# Stopping

# Ctrl-C, kill, a closed terminal, and the two with which SLURM warns of preemption.
NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
SIGNALS = [number for number in signal.Signals if number.name in NAMES]  # Windows has only two


class StopRequests:
    """Within this, a signal is only noted, so that the work can stop where it is safe to."""

    requested = False
    checks = 0

    def __enter__(self) -> Self:
        # A signal that is ignored, as under nohup, stays so.
        heeded = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        self.handlers = {number: signal.signal(number, self.request) for number in heeded}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def request(self, number: int, frame: object) -> None:
        self.requested = True

    def check(self) -> None:
        """Raise Stopped if any process was asked to stop. All of them raise it in the same call."""
        self.checks += 1
        # Asking the others makes every process wait for the slowest, so they seldom do.
        if (WORLD_SIZE == 1 or self.checks % 8 == 0) and any(gather(self.requested)):
            raise Stopped
