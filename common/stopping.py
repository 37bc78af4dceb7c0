"""Requests to stop a training run, put off until its checkpoint can be written."""

import signal
import time
from typing import Self

from common import distributed
from common.cli import Stopped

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
        if self.checks < self.due and distributed.WORLD_SIZE > 1:
            return
        now = time.monotonic()
        calls_per_second = self.checks / max(now - self.exchanged_at, 1e-6)
        wish = min(int(calls_per_second * EXCHANGE_EVERY), 2 * self.checks)
        requests, wishes = zip(*distributed.gather((self.requested, wish)))
        self.checks, self.due, self.exchanged_at = 0, min(wishes), now
        if any(requests):
            raise Stopped
