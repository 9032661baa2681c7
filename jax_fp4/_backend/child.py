"""The child process in which unproven kernels are checked and timed.

A bad address or a hang would otherwise bring down the user's process. The parent writes a pickled
`Request` to the child, which is `jax_fp4._cli.trial`, and reads one line back.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from typing import IO, Literal

from jax_fp4._backend import devices
from jax_fp4_kernels.core.problem import Problem
from jax_fp4_kernels.core.target import Target

# The child's lines of output. Any failure after LAUNCHING is blamed on the kernel.
LAUNCHING = "jax_fp4 trial: launching"
ANSWER = "jax_fp4 trial: answer "
# The answers. Any other says what the kernel did wrong.
PASSED = "passed"
TOOK = "took "  # Microseconds follow.
NOT_TRIED = "not tried: "  # The reason follows. It says nothing about the kernel.
NO_ANSWER = "no answer in "

_COMMAND = ("-m", "jax_fp4._cli.trial")
_IDLE_SECONDS = 20.0  # After this long without a request, the child gives its GPU memory back.


@dataclass(frozen=True)
class Request:
    """Asks to check or to time one configuration of a kernel, on the GPU with this `ordinal`."""

    task: Literal["check", "time"]
    kernel: str
    problem: Problem
    target: Target
    config: object
    ordinal: int | None


def ordinal(target: Target) -> int | None:
    """The driver's number for this process's GPU."""
    device = devices.attached_device(target.platform)
    return None if device is None else device.local_hardware_id


def environment() -> dict[str, str]:
    """The environment for a child that has the same import path and preallocates no GPU memory."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


class Child:
    """One child for many requests. A new one starts after a failure, or after a long pause."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        self._idle: threading.Timer | None = None

    def start(self) -> None:
        """Starts the child if need be, so that it imports JAX while the caller compiles."""
        with self._lock, contextlib.suppress(OSError):  # `ask` reports the error.
            self._started()
            self._stop_when_idle()

    def ask(self, request: Request, seconds: float) -> str:
        """The child's answer, or a description of how it crashed or timed out."""
        with self._lock:
            try:
                answer = self._exchange(*self._started(), request, seconds)
            except OSError as error:
                answer = NOT_TRIED + str(error)
            if answer == PASSED or answer.startswith(TOOK):
                self._stop_when_idle()
            else:  # A GPU context stays unusable after a fault.
                self.stop()
            return answer

    def stop(self) -> None:
        with self._lock:
            running, self._running = self._running, None
            if running is not None:
                with contextlib.suppress(BrokenPipeError), running[1], running[0] as process:
                    process.kill()

    def _started(self) -> tuple["subprocess.Popen[bytes]", IO[bytes]]:
        if self._running is not None and self._running[0].poll() is not None:
            self.stop()
        if self._running is None:
            errors, pipe = tempfile.TemporaryFile(), subprocess.PIPE  # noqa: SIM115
            command = [sys.executable, *_COMMAND]
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=errors, env=environment()
            )
            self._running = process, errors
        return self._running

    def _stop_when_idle(self) -> None:
        def stop() -> None:
            with self._lock:
                if self._idle is timer:  # No request has come since.
                    self.stop()

        if self._idle is not None:
            self._idle.cancel()
        self._idle = timer = threading.Timer(_IDLE_SECONDS, stop)
        timer.daemon = True
        timer.start()

    @staticmethod
    def _exchange(
        process: "subprocess.Popen[bytes]", errors: IO[bytes], request: Request, seconds: float
    ) -> str:
        assert process.stdin is not None and process.stdout is not None
        is_late, has_launched = threading.Event(), False

        def give_up() -> None:
            is_late.set()
            process.kill()

        watchdog = threading.Timer(seconds, give_up)
        watchdog.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(pickle.dumps(request))
                process.stdin.flush()
            for raw in process.stdout:
                line = raw.decode(errors="replace").rstrip()
                if line.startswith(ANSWER):
                    return line.removeprefix(ANSWER)
                has_launched |= line == LAUNCHING
            status = process.wait()
        except BaseException:  # Such as Ctrl-C. The next request must not get this one's answer.
            process.kill()
            process.wait()
            raise
        finally:
            watchdog.cancel()

        if is_late.is_set():
            ending = f"{NO_ANSWER}{seconds:.3g} s"
        elif status == -signal.SIGKILL:  # From outside, as when the host's memory is full.
            return NOT_TRIED + "it was killed"
        else:
            errors.seek(0)
            last_words = errors.read().decode(errors="replace").strip().splitlines()[-1:]
            ending = ": ".join([f"exit status {status}", *last_words])
        return ending if has_launched else NOT_TRIED + ending


SHARED = Child()  # For every kernel that this process lowers.
