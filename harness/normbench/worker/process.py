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
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from normbench.worker.messages import Description, Failure
from normbench.worker.session import Session
from normops.registry import Source

_START_SECONDS = 15.0
_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "NUMBA")


class Worker:
    """A backend in this very process, where a debugger can reach it."""

    def __init__(self, source: Source, threads: int | None) -> None:
        self.source, self.threads = source, threads
        self._description: Description | None = None
        self._session = Session()

    def describe(self) -> Description:
        """Load the backend, unless it is loaded."""
        if self._description is None:
            self._description = self._request("load", self.source, self.threads)
        return self._description

    def ask(self, request: str, *arguments: Any) -> Any:
        """Call a method of the worker's Session. Raises Failure."""
        self.describe()
        return self._request(request, *arguments)

    def _request(self, request: str, *arguments: Any) -> Any:
        return self._session.serve(request, arguments)

    def stop(self) -> None:
        """End the process, if the worker has one. The next request starts another."""

    def printed(self) -> str:
        """A note on what the backend wrote to stdout, if that was hidden."""
        return ""


class Process(Worker):
    """A backend in a process of its own, which may crash, hang or print."""

    def __init__(self, source: str, threads: int | None, timeout: float) -> None:
        super().__init__(source, threads)
        self._timeout, self._child = timeout, None
        self._files = contextlib.ExitStack()
        self._stdout, self._stderr = self._scratch_file(), self._scratch_file()
        weakref.finalize(self, self._files.close)
        self.start()

    def _scratch_file(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile("a+b", buffering=0))

    _child: subprocess.Popen[bytes] | None

    def start(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            settings = {f"{name}_NUM_THREADS": str(self.threads) for name in _THREAD_VARIABLES}
            printed = self._stdout.fileno()
            self._stderr.truncate(0)
            self._child = subprocess.Popen(
                [sys.executable, "-Pum", "normbench.worker", str(os.getpid()), str(printed)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                pass_fds=[printed],
                env={**os.environ, **(settings if self.threads else {}), "PYTHONHASHSEED": "0"},
                process_group=0,
            )
            self._end = weakref.finalize(self, _end, self._child)
        return self._child

    def _request(self, request: str, *arguments: Any) -> Any:
        child, expired = self.start(), threading.Event()
        assert child.stdin and child.stdout
        grace = self._description.compile_seconds if self._description else _START_SECONDS

        def expire() -> None:
            expired.set()
            _signal(child, signal.SIGKILL)

        alarm = threading.Timer(self._timeout + grace, expire)
        alarm.daemon = True
        alarm.start()
        try:
            pickle.dump((request, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            reply = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            code = child.wait()
            reply = Failure("crashed", self._cause_of_death(code), fatal=True)
            if expired.is_set():
                reply = Failure("timeout", f"no answer in {alarm.interval:g} s", fatal=True)
        finally:
            alarm.cancel()
        if isinstance(reply, Failure):
            if reply.fatal:
                self.stop()
            raise reply
        return reply

    def _cause_of_death(self, code: int) -> str:
        cause = f"its process exited with status {code}"
        if code < 0:
            cause = f"its process died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            return f"{cause}, as when memory runs out"
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - 20_000))
        said = self._stderr.read().decode(errors="replace")
        stack = re.findall(r'File "(.+)", line (\d+) in', said)
        for file, line in sorted(stack, key=lambda frame: "/lib/python" in frame[0])[:1]:
            return f"{cause} at {Path(file).name}, line {line}"
        return ": ".join([cause, *said.strip().splitlines()[-1:]])

    def pause(self, paused: bool) -> None:
        if self._child:
            _signal(self._child, signal.SIGSTOP if paused else signal.SIGCONT)

    @contextlib.contextmanager
    def awake(self) -> Iterator[Process]:
        """Let a paused worker run for a while."""
        self.pause(False)
        try:
            yield self
        finally:
            self.pause(True)

    def stop(self) -> None:
        if self._child:
            self._end()
        self._child = self._description = None

    def printed(self) -> str:
        size = self._stdout.seek(0, os.SEEK_END)
        self._stdout.seek(0)
        first = self._stdout.readline(60).decode(errors="replace").strip()
        return f"printed {size:,} bytes to stdout, starting {first!r}" if size else ""


def _signal(child: subprocess.Popen[bytes], number: int) -> None:
    """To the worker and whatever it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, number)


def _end(child: subprocess.Popen[bytes]) -> None:
    _signal(child, signal.SIGKILL)
    with contextlib.suppress(BrokenPipeError), child:
        child.wait()
