"""Where the work runs."""

import argparse
import atexit
import functools
import os
import signal
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from common import cli
from common.cli import BadInput, Stopped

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


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    default = "a GPU if there is one, but the CPU for a toy on a Mac"
    parser.add_argument("--device", help=f"cpu, cuda, cuda:N or mps (default: {default})")


def choose_device(name: str | torch.device | None, small: bool) -> torch.device:
    """The device of that name, or the best one here. `small` says that the model is a toy."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    kinds = ["cpu", gpu.type] if gpu else ["cpu"]
    if name is None:
        # A toy's step is too small for Apple's GPU, and several processes cannot share that GPU.
        unsuitable = kinds[-1] == "mps" and (small or WORLD_SIZE > 1)
        name = "cpu" if unsuitable else kinds[-1]
    kind, _, number = str(name).partition(":")
    if kind not in kinds or not (number or "0").isdecimal():
        raise BadInput(f"--device {name}: not on this machine; use {' or '.join(kinds)}")
    if kind == "cpu":
        keep_freed_memory()
    if kind != "cuda":
        return torch.device(kind)

    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        advice = "choose another --device, or use torchrun --nproc-per-node gpu"
        raise BadInput(f"there is no GPU number {index}; {advice}")
    torch.cuda.set_device(index)
    # cuDNN's attention plans again for each new length of sequence, and masks have a hundred.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def keep_freed_memory() -> None:
    """Spare a small model the page faults that take a seventh of its time on Linux.

    malloc gives freed memory back to the system, and must then fetch it for the next batch. It
    keeps up to twice the largest block that it has seen freed, so we show it a large one.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8)


def training_dtype(name: str | None, device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it: emulated, it is slower than float32.

    Apple's GPU has it, but torch has given wrong gradients with it there.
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


def cores() -> int:
    """This process's share of the cores that the job was given."""
    given = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (given or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def memory() -> int:
    """This process's share of the memory that the job was given, in bytes."""
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    given = min([machine, *memory_limits()])
    return given // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """SLURM and Docker set a limit on one of a process's control groups, or on a group above it."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():  # only Linux has them
        return
    for line in memberships.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        folder = root / f"sys/fs/cgroup/{controller}/{group}"
        for above in [folder, *folder.parents]:
            for file in (above / "memory.max", above / "memory.limit_in_bytes"):  # version 2, or 1
                if os.access(file, os.R_OK) and file.read_text().strip() != "max":
                    yield int(file.read_text())


def has_compiler(device: torch.device) -> bool:
    try:
        torch.compile(torch.sin)(torch.zeros(2, device=device))
    except RuntimeError:
        return False
    return True


def keep_graphs_whole() -> None:
    """Under DDP, torch cuts compiled code up, to send gradients early. A block is small enough."""
    with suppress(AttributeError):  # the setting is private
        torch._dynamo.config.optimize_ddp = False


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


# Ctrl-C, kill, a closed terminal, and the two with which SLURM warns of preemption.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
EXCHANGE_EVERY = 2.0  # seconds


class StopRequests:
    def __enter__(self) -> Self:
        self.requested = False
        self.checks, self.due, self.exchanged_at = 0, 1, time.monotonic()
        self.handlers = {number: signal.getsignal(number) for number in SIGNALS}
        for number, handler in self.handlers.items():
            nohup = number == signal.SIGHUP and handler == signal.SIG_IGN
            if not nohup:
                signal.signal(number, self.request)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def request(self, number: int, frame: object) -> None:
        self.requested = True

    def check(self) -> None:
        """Raise Stopped if any process was asked to stop. All of them raise it in the same call.

        Asking the others makes every process wait for the slowest. So they agree each time on how
        many calls to let pass, from the pace of the last ones.
        """
        self.checks += 1
        if self.checks < self.due and WORLD_SIZE > 1:
            return
        now = time.monotonic()
        calls_per_second = self.checks / max(now - self.exchanged_at, 1e-6)
        wish = min(int(calls_per_second * EXCHANGE_EVERY), 2 * self.checks)
        requests, wishes = zip(*gather((self.requested, wish)))
        self.checks, self.due, self.exchanged_at = 0, min(wishes), now
        if any(requests):
            raise Stopped


THREADS = min(cores(), 16)
POOL = ThreadPoolExecutor(THREADS)  # it starts no thread until it is given work


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made in a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def look_ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, each taken a few turns early, so that there is work for all of `POOL`."""
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > THREADS:
            yield waiting.popleft()
    yield from waiting


@contextmanager
def handling(names: Iterable[str], handler: Any) -> Iterator[None]:
    """Within this, `handler` gets those of the signals that this system has and does not ignore."""
    numbers = [number for number in signal.Signals if number.name in names]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # nohup
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, old_handler in before.items():
            signal.signal(number, old_handler)
