"""Notices the signals that stop the agent. They are blocked and polled, so that none cuts a step short."""

import signal
import time


class StopSignals:
    """Blocks the stop signals. Make it before any thread, since threads and children inherit the block."""

    def __init__(self) -> None:
        self._numbers = {signal.SIGTERM, signal.SIGINT}
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
            self._numbers.add(signal.SIGHUP)
        self._caught = False
        for number in self._numbers:  # a thread that a site's start-up code has made would die of it
            signal.signal(number, self._catch)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._numbers)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm may warn every process of a job with it

    def after(self, seconds: float) -> bool:
        """Sleeps, and returns whether a stop signal has come.

        `sigtimedwait` would report one that never came if the process is suspended meanwhile.
        """
        time.sleep(seconds)
        return not self._numbers.isdisjoint(signal.sigpending()) or self._caught

    def _catch(self, *_: object) -> None:
        self._caught = True
