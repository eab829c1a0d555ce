"""Runs a scenario in a new interpreter, where normops has not set anything up yet."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

PREAMBLE = """
import os, signal, sys, threading, time, numpy, normops
x = numpy.arange(3e5, dtype="f4").reshape(300, -1)

def right(values=x):
    '''Whether layer_norm agrees with its formula.'''
    wide = x.astype("f8")
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    return numpy.allclose(numpy.asarray(normops.layer_norm(values)), expected, atol=1e-4)

def in_child(check=right):
    '''Whether `check` holds in a forked child. One that hangs is ended.'''
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0

def start(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread

def on_import(name, action):
    '''Call `action` in the middle of importing a module, with its import lock held.'''
    def hook(event, arguments):
        if event == "exec" and pending and name in sys.modules:
            pending.pop()()
    pending = [action]
    sys.addaudithook(hook)
"""


def python(code, **variables):
    """What the code prints. It must print no error, not even one that Python ignores."""
    command = [sys.executable, "-W", "ignore", "-c", PREAMBLE + textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=280)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode, errors) == (0, "")
    return output.strip()
