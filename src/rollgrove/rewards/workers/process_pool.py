"""Run reward functions in worker processes, and replace a worker that hangs, dies or takes too much memory.

`main.py` is the worker's side.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import cloudpickle

from rollgrove.errors import InputError
from rollgrove.rewards.functions import LoadedFunction
from rollgrove.rewards.module_globals import WithModuleGlobals
from rollgrove.rewards.outcomes import Arguments, CallFailure, Outcome, ResultParser
from rollgrove.rewards.workers import main, memory
from rollgrove.utils.runtime import gather
from rollgrove.utils.text import error_summary, format_bytes

logger = logging.getLogger(__name__)

_STARTUP_TIMEOUT_SECONDS = 600
# An async worker enforces the timeout itself. If its report is this many seconds late, its event loop is blocked.
_ASYNC_GRACE_SECONDS = 2
_MEMORY_CHECK_SECONDS = 0.1
_STDERR_FD = 2


class _WorkerProcess:
    """A worker process and the socket to it. When the process ends, its pending calls fail."""

    def __init__(self, num_threads: int | None) -> None:
        thread_limit = {"OMP_NUM_THREADS": str(num_threads)} if num_threads else {}
        self._socket, child_socket = socket.socketpair()
        options = ["-P", "-u", "-B"] if sys.dont_write_bytecode else ["-P", "-u"]
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, *options, "-m", main.__name__, str(child_socket.fileno()), str(os.getpid())],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR_FD,  # the command may be writing JSON to standard output
                start_new_session=True,  # Ctrl-C must reach only the trainer
                env={**thread_limit, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._pending_calls: dict[int, asyncio.Future[Outcome]] = {}
        self._call_ids = itertools.count()
        self._writer: asyncio.StreamWriter | None = None
        self._receiver: asyncio.Task[None] | None = None
        self.has_ended = False
        self.bytes_when_loaded: int | None = None
        """The memory that the worker had when it had loaded its functions. Its cap is on top of that."""

    @property
    def pid(self) -> int:
        return self._process.pid

    async def load(self, pickled_functions: dict[int, bytes], is_async: bool) -> None:
        """Send the functions to the worker, and wait until it has loaded them."""
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(main.encode_message((sys.path, pickled_functions, is_async)))
        try:
            error = await asyncio.wait_for(main.receive_message(reader), _STARTUP_TIMEOUT_SECONDS)
        except TimeoutError:
            error = f"importing them takes more than {_STARTUP_TIMEOUT_SECONDS} s"
        except (EOFError, ConnectionError):
            error = "it exits while importing them"
        if error is not None:
            raise InputError(
                f"a worker process can't load the reward functions: {error}\n"
                "With reward.workers=0 they run in the trainer's process."
            )
        self.bytes_when_loaded = memory.largest_process_bytes([self.pid])[self.pid]
        self._receiver = asyncio.create_task(self._receive_outcomes(reader))

    async def call(
        self, index: int, arguments: Arguments, parser: ResultParser, timeout: float, grace: float = 0
    ) -> Outcome:
        """Call the function `index`. Kill the process if there is no outcome within `timeout + grace` seconds."""
        assert self._writer is not None
        call_id = next(self._call_ids)
        # A row can hold an object of a class from the user's script, which the worker can't import.
        self._writer.write(main.encode_message((call_id, index, arguments, parser, timeout), cloudpickle.dumps))
        future = asyncio.Future[Outcome]()
        self._pending_calls[call_id] = future
        try:
            return await asyncio.wait_for(future, timeout + grace)
        except TimeoutError:
            logger.info("reward worker (pid %s) gave no result within %g s; killing it", self.pid, timeout)
            self.kill(CallFailure.timeout(timeout))
            return CallFailure.timeout(timeout)
        finally:
            del self._pending_calls[call_id]

    def kill(self, failure: CallFailure | None = None) -> None:
        """Kill the process, and fail its pending calls with `failure`, or else with the exit status."""
        if self.has_ended:
            return
        self.has_ended = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # the whole group, since a reward function may have started processes
        status = self._process.wait()
        logger.info("reward worker (pid %s) ended with exit status %s", self.pid, status)

        if self._receiver is not None:
            self._receiver.cancel()
        (self._writer or self._socket).close()
        for future in self._pending_calls.values():
            if not future.done():
                future.set_result(failure or CallFailure(f"its worker process died, with exit status {status}"))

    async def _receive_outcomes(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                call_id, outcome = await main.receive_message(reader)
                future = self._pending_calls.get(call_id)
                if future is not None and not future.done():
                    future.set_result(outcome)
        self.kill()


class _WorkerSlot:
    """A slot in the pool. It holds one process at a time, and starts a new one when the last has ended."""

    def __init__(self, functions: Sequence[LoadedFunction], pickled_functions: dict[int, bytes]) -> None:
        self._names = ", ".join(dict.fromkeys(function.name for function in functions))
        self._pickled_functions = pickled_functions
        self._is_async = functions[0].is_async
        self._num_threads = None if functions[0].builtin_info.warm_up else 1  # only a reward model may use all cores
        self._process: _WorkerProcess | None = None
        self._start_lock = asyncio.Lock()

    async def running_process(self) -> _WorkerProcess:
        """Return the slot's process, with its functions loaded. Start one if there is none."""
        async with self._start_lock:
            if self._process is None or self._process.has_ended:
                start = time.monotonic()
                self._process = _WorkerProcess(self._num_threads)
                logger.info("starting a reward worker (pid %s) for %s", self._process.pid, self._names)
                try:
                    await self._process.load(self._pickled_functions, self._is_async)
                except BaseException:
                    self._process.kill()
                    raise
                logger.info("reward worker (pid %s) is ready after %.1f s", self._process.pid, time.monotonic() - start)
            return self._process

    @property
    def process(self) -> _WorkerProcess | None:
        """The slot's process, if it has a live one."""
        return None if self._process is None or self._process.has_ended else self._process

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()


class _SubPool:
    """A set of workers that have all loaded the same functions. A sync worker takes one call at a time."""

    def __init__(self, functions: Sequence[LoadedFunction], num_workers: int) -> None:
        self.function_indices = {function: index for index, function in enumerate(functions)}
        pickled_functions = {index: _pickle_function(function) for index, function in enumerate(functions)}
        self.slots = [_WorkerSlot(functions, pickled_functions) for _ in range(num_workers)]
        self.idle_slots = list(self.slots)
        self.has_idle_slot = asyncio.Semaphore(num_workers)


class WorkerPool:
    """The reward workers of a run.

    The sync functions share `num_workers` workers. An async function, or one that loads a model, gets an extra worker
    to itself.
    """

    def __init__(
        self, functions: Sequence[LoadedFunction], num_workers: int, timeout: float, max_memory_gb: float | None = None
    ) -> None:
        self._timeout = timeout
        self._memory_cap = memory.cap_in_bytes(max_memory_gb)
        self._memory_watcher: asyncio.Task[None] | None = None
        dedicated = [function for function in functions if function.is_async or function.builtin_info.warm_up]
        shared = [function for function in functions if function not in dedicated]
        sub_pools = [_SubPool([function], num_workers=1) for function in dedicated]
        if shared:
            sub_pools.append(_SubPool(shared, num_workers))
        self._sub_pool_of = {function: sub_pool for sub_pool in sub_pools for function in sub_pool.function_indices}
        self._slots = [slot for sub_pool in sub_pools for slot in sub_pool.slots]

    async def start(self) -> None:
        await gather(slot.running_process() for slot in self._slots)
        self._memory_watcher = asyncio.create_task(self._watch_memory())

    async def _watch_memory(self) -> None:
        """Kill each worker that grows past the cap, before the system picks a process to kill, such as the trainer."""
        while True:
            await asyncio.sleep(_MEMORY_CHECK_SECONDS)
            processes = {slot.process.pid: slot.process for slot in self._slots if slot.process}
            for pid, size in memory.largest_process_bytes(processes).items():
                process = processes[pid]
                if process.bytes_when_loaded is None or size - process.bytes_when_loaded <= self._memory_cap:
                    continue
                logger.info("reward worker (pid %s) has grown to %s; killing it", pid, format_bytes(size))
                error = (
                    f"its worker process took more than {format_bytes(self._memory_cap)} of memory "
                    "(reward.max_memory_gb), and was ended. If the reward needs that much, raise the setting"
                )
                process.kill(CallFailure(error))

    async def call(self, function: LoadedFunction, arguments: Arguments) -> Outcome:
        sub_pool = self._sub_pool_of[function]
        index = sub_pool.function_indices[function]
        if function.is_async:
            process = await sub_pool.slots[0].running_process()
            return await process.call(index, arguments, function.parser, self._timeout, grace=_ASYNC_GRACE_SECONDS)

        async with sub_pool.has_idle_slot:
            slot = sub_pool.idle_slots.pop()
            try:
                process = await slot.running_process()
                return await process.call(index, arguments, function.parser, self._timeout)
            except asyncio.CancelledError:
                slot.kill()  # it is still busy with the cancelled call
                raise
            finally:
                sub_pool.idle_slots.append(slot)

    def close(self) -> None:
        if self._memory_watcher is not None:
            self._memory_watcher.cancel()
        for slot in self._slots:
            slot.kill()


def _pickle_function(function: LoadedFunction) -> bytes:
    """Pickle the function, or its reference if it has one, together with its warm-up (the loading of a model)."""
    sent = function.reference or WithModuleGlobals(function.function)
    try:
        return bytes(cloudpickle.dumps((sent, function.builtin_info.imports, function.builtin_info.warm_up)))
    except Exception as error:  # the type of the error depends on what the function's closure holds
        raise InputError(
            f"the function {function.name} can't be sent to a worker process ({error_summary(error)}). "
            "Set reward.workers=0 to run it in the trainer's process."
        ) from None
