"""Contenders that need a process of their own, which starts while the others compile.

The two sides exchange lines of JSON. The child gets its list of jobs and answers once it is ready;
after that it uses the device only to measure a job whose index it is sent.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from jax_fp4._backend.child import environment as child_environment
from jax_fp4._backend.verify import describe
from jax_fp4._cli.bench.cases import Case

Job = tuple[Case, str]
Measure = Callable[[], dict[str, Any]]

_TIME_LIMIT = 600.0


class Worker(contextlib.AbstractContextManager["Worker"]):
    """The parent's side of `python -m module`, whose main calls `serve`."""

    def __init__(self, module: str, jobs: Sequence[Job], environment: Mapping[str, str]) -> None:
        self.jobs = list(jobs)
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=child_environment() | dict(environment),
        )
        self._send([(asdict(case), contender) for case, contender in jobs])

    def wait(self) -> None:
        """Returns when the child is ready, or gone."""
        self._receive()

    def measure(self, job: Job) -> dict[str, Any]:
        self._send(self.jobs.index(job))
        return self._receive()

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        with contextlib.suppress(BrokenPipeError), self._log, self._child:
            pass

    def _send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `_receive` reports the child's end.
            print(json.dumps(message), file=self._child.stdin, flush=True)

    def _receive(self) -> dict[str, Any]:
        assert self._child.stdout is not None
        deadline = threading.Timer(_TIME_LIMIT, self._child.kill)
        deadline.start()
        try:
            line = self._child.stdout.readline()
        finally:
            deadline.cancel()
        if line:
            return json.loads(line)
        status = self._child.wait()
        self._log.seek(0)
        return {"failure": f"its process ended with status {status}: {self._log.read()[-300:]}"}


def serve(prepare: Callable[[list[Job]], Sequence[Measure]]) -> None:
    """The child's side. `prepare` returns a way to measure each job."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print must not be mistaken for an answer.
    measures = prepare([(Case(**case), name) for case, name in json.loads(sys.stdin.readline())])
    print("{}", file=answers)
    for line in sys.stdin:
        try:
            figures = measures[json.loads(line)]()
        except Exception as error:
            figures = {"failure": describe(error)}
        print(json.dumps(figures), file=answers)
