"""A worker's main loop. Requests and replies use the pipes that were its stdin and stdout."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main(parent: int) -> None:
    if sys.platform == "linux":  # Even a suspended or hung worker ends with the harness.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
        import fcntl

        for pipe in (0, 1):
            with contextlib.suppress(OSError):  # A user's pipes have a quota.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    del sys.argv[1:]  # A backend file may parse them.
    faulthandler.enable(all_threads=False)

    from normbench.workers import pipes
    from normbench.workers.messages import Failure
    from normbench.workers.session import Session

    session = Session()
    while requests.peek(1):
        try:
            reply = session.serve(*pipes.receive(requests))
        except Failure as failure:
            reply = failure
        pipes.send(reply, replies)
        del reply


if __name__ == "__main__":
    main(int(sys.argv[1]))
