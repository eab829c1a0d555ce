"""A kernel as Python calls it: a built-in function that allocates the results and runs the job.

A call of a Numba function takes microseconds to unbox its arguments. This takes a tenth of that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from normops.runtime.compiled import shortcut, threads
from normops.runtime.compiled.memory import (
    WORD,
    c_function,
    call_address,
    copy_bytes,
    launch_at,
    peek,
    poke,
    stack_maker,
)
from normops.runtime.compiled.objects import (
    as_float,
    as_integer,
    bytes_of,
    call_with,
    data_of,
    dict_item,
    fingerprint,
    forget,
    keep,
    new_array,
    new_tensor,
    new_tuple,
    set_item,
    tuple_item,
    tuple_size,
)
from normops.runtime.compiled.primitives import inline
from normops.runtime.records import LINE, MOST_JOB_BYTES, SAVED_BYTES

_job_space, _saved_space = stack_maker(MOST_JOB_BYTES), stack_maker(SAVED_BYTES)
_argument_space = stack_maker(3 * WORD)
_as_address, _call = c_function("PyLong_AsVoidPtr"), c_function("PyObject_CallNoArgs")
_release_gil, _take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")


def exports(variant: None) -> list[Callable[..., object]]:
    return [
        entry,
        shortcut.run_planned,
        threads.serve,
        threads.member,
        fingerprint,
        new_array,
        new_tensor,
    ]


def entry(template: int, arguments: int, count: int) -> int:
    """The built-in `(operands, eps, out)`. Like any, it returns zero if an exception is set."""
    operands, eps, out = peek(arguments), peek(arguments + WORD), peek(arguments + 2 * WORD)
    model, address = bytes_of(template), _job_space()
    copy_bytes(address, model, launch_at(model).size)
    job, returned = launch_at(address), 0
    job.eps, job.saved = as_float(eps), _saved_space()
    results = new_tuple(job.result_count)
    if results != 0 and _place_arrays(address, model + job.size, operands, out, results):
        prepared = _call(job.prepare) if job.prepare else 0
        if _take_prepared(job, prepared):
            _run(address)
            if job.deferred == 0 or _complete(job, operands, eps, results):
                returned = tuple_item(results, 0) if job.result_count == 1 else results
                keep(returned)
        forget(prepared)
    forget(results)
    return returned


@inline
def _place_arrays(address: int, table: int, operands: int, out: int, results: int) -> bool:
    """Allocate the results, and give the job the addresses of all arrays."""
    job = launch_at(address)
    for index in range(job.operand_count + job.result_count):
        source, place = peek(table + 2 * index * WORD), peek(table + (2 * index + 1) * WORD)
        if index < job.operand_count:
            array = dict_item(operands, source)
        else:
            if index == job.operand_count and out != job.none:
                array = out
                keep(out)
            else:
                array = _call(source)
            set_item(results, index - job.operand_count, array)
        data = data_of(job, array) if array != 0 else -1
        if data < 0:
            return False
        poke(address + place, data)
    return True


@inline
def _take_prepared(job: Any, prepared: int) -> bool:
    """Read the threads and the scratch from what `job.prepare` returned."""
    job.threads = 1
    if prepared == 0:
        return job.prepare == 0  # type: ignore[no-any-return]
    job.threads = as_integer(tuple_item(prepared, 0))
    job.parallel = _as_address(tuple_item(prepared, 1))
    if tuple_size(prepared) > 2:
        job.scratch = (data_of(job, tuple_item(prepared, 2)) + LINE - 1) & -LINE
    return True


@inline
def _run(address: int) -> None:
    job = launch_at(address)
    job.streaming = job.threads <= job.streaming_threads
    thread_state = _release_gil() if job.release else 0
    threads.share_out(address, job.work, job.items)
    if job.work_strips:
        threads.share_out(address, job.work_strips, job.strips)
    if job.finish:
        call_address(job.finish, address)
    if job.release:
        _take_gil(thread_state)


@inline
def _complete(job: Any, operands: int, eps: int, results: int) -> bool:
    arguments = _argument_space()
    poke(arguments, operands)
    poke(arguments + WORD, eps)
    poke(arguments + 2 * WORD, results)
    outcome = call_with(job.complete, arguments, 3, 0)
    forget(outcome)
    return outcome != 0  # type: ignore[no-any-return]
