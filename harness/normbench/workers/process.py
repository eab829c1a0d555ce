"""The harness's end of a worker: starts it, asks, waits, and explains its death."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

from normbench.workers import pipes
from normbench.workers.loading import Choice
from normbench.workers.messages import Description, Failure
from normbench.workers.session import Session
from normbench.workers.watchdog import Watchdog

_START_SECONDS = 15.0


class Worker:
    """A backend in this very process, where a debugger can reach it."""

    def __init__(self, source: Choice, threads: int | None) -> None:
        self.source, self.threads = source, threads
        self._description: Description | None = None
        self._session = Session()
        self.errors: dict[object, BaseException] = {}
        """What the backend raised in this process: the first error from each place."""

    def describe(self) -> Description:
        """Load the backend, unless it is loaded."""
        return self.begin_loading()()

    def begin_loading(self) -> Callable[[], Description]:
        """As `describe`, but gives a function that waits for it. Others may load meanwhile."""
        if known := self._description:
            return lambda: known
        reply = self._send("load", (self.source, self.threads))

        def finish() -> Description:
            self._description = found = reply()
            return found  # type: ignore[no-any-return]

        return finish

    def runs_by_default(self) -> bool:
        """Without the imports that `describe` may take."""
        return bool(self._request("runs_by_default", self.source))

    def ask(self, request: str, *arguments: Any) -> Any:
        """Call a method of the worker's Session. Raises Failure."""
        return self.begin(request, *arguments)()

    def begin(self, request: str, *arguments: Any) -> Callable[[], Any]:
        """As `ask`, but gives a function that waits for the reply. Others may work meanwhile."""
        self.describe()
        return self._send(request, arguments)

    def _request(self, request: str, *arguments: Any) -> Any:
        return self._send(request, arguments)()

    def _send(self, request: str, arguments: Sequence[Any]) -> Callable[[], Any]:
        return partial(self._serve, request, arguments)

    def _serve(self, request: str, arguments: Sequence[Any]) -> Any:
        try:
            return self._session.serve(request, arguments)
        except Failure as failure:
            if failure.status == "crashed" and (error := failure.__cause__):
                *_, innermost = traceback.extract_tb(error.__traceback__)
                self.errors.setdefault((innermost.filename, innermost.lineno), error)
            raise

    def stop(self) -> None:
        """End the process, if the worker has one. The next request starts another."""

    def forget(self) -> None:
        """Free the memory of the last timed case."""
        if self._description:
            self._request("forget")

    def printed(self) -> str:
        """A note on what the backend printed, if that was hidden."""
        return ""


class Process(Worker):
    """A backend in a process of its own, which may crash, hang or print.

    Between requests it is suspended: an idle thread pool spins, and would slow the others.
    """

    def __init__(
        self, source: Choice, threads: int, timeout: float, environment: dict[str, str]
    ) -> None:
        super().__init__(source, threads)
        self._environment = environment
        self._timeout, self._printed = timeout, ""
        self._child: subprocess.Popen[bytes] | None = None
        self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
            self._child = subprocess.Popen(
                [sys.executable, "-Wignore", "-Pum", str(__package__), str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment,
                process_group=0,  # Ctrl-C is for the harness alone.
            )
            self._handle = psutil.Process(self._child.pid)
            self._end = weakref.finalize(self, _end, self._child, self._log)
        return self._child

    def _send(self, request: str, arguments: Sequence[Any]) -> Callable[[], Any]:
        child = self._start()
        self._pause(False)
        self._watched(child, partial(pipes.send, (request, arguments), child.stdin))
        return partial(self._receive, child)

    def _receive(self, child: subprocess.Popen[bytes]) -> Any:
        reply = self._watched(child, partial(pipes.receive, child.stdout))
        self._pause(True)
        if isinstance(reply, Failure):
            self._fail(reply)
        return reply

    def _watched(self, child: subprocess.Popen[bytes], transfer: Callable[[], Any]) -> Any:
        """Raises Failure if the process dies, or keeps the transfer waiting too long."""
        grace = self._description.compile_seconds if self._description else _START_SECONDS
        death = ""
        with Watchdog(self._timeout + grace, partial(_kill, child)) as watchdog:
            try:
                reply = transfer()
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                death = self._cause_of_death(child.wait())
        if watchdog.expired:
            self._fail(Failure("timeout", f"no answer in {watchdog.seconds:g} s", fatal=True))
        if death:
            self._fail(Failure("crashed", death, fatal=True))
        return reply

    def _fail(self, failure: Failure) -> NoReturn:
        if failure.fatal:
            self.stop()
        raise failure

    def _cause_of_death(self, code: int) -> str:
        cause = f"its process exited with status {code}"
        if code < 0:
            cause = f"its process died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"
        if code == -9:
            return f"{cause}, as when memory runs out"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 20_000))
        said = self._log.read().decode(errors="replace")
        stack = re.findall(r'File "(.+)", line (\d+) in', said)
        for file, line in sorted(stack, key=lambda frame: "/lib/python" in frame[0])[:1]:
            return f"{cause} at {Path(file).name}, line {line}"
        return ": ".join([cause, *said.strip().splitlines()[-1:]])

    def _pause(self, paused: bool) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._handle.suspend() if paused else self._handle.resume()

    def stop(self) -> None:
        if self._child:
            self._end()
        self._child = self._description = None

    def printed(self) -> str:
        if self._child and not self._printed and self._log.seek(0, os.SEEK_END):
            self._log.seek(0)
            first = self._log.read(2000).decode(errors="replace").strip().partition("\n")[0]
            self._printed = f"printed {first[:60]!r}; --in-process shows all that it prints"
        return self._printed


def _kill(child: subprocess.Popen[bytes]) -> None:
    """End the worker, and whatever it started."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()


def _end(child: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    _kill(child)
    with contextlib.suppress(BrokenPipeError), log, child:
        child.wait()
