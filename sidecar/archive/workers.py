"""Distributes folders among worker processes.

Even a single job runs in a worker, because some damaged files make pyarrow abort. Each worker has its own pipe, so a
worker that dies fails only its current folder. A `concurrent.futures` pool would fail as a whole. When its pipe closes,
or the parent dies, a worker cannot send its next report, so it cleans up and exits.
"""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from sidecar.archive.find import Folder
from sidecar.archive.options import Options
from sidecar.archive.outcome import Outcome, Progress, Status


def process_all(
    folders: list[Folder], options: Options, jobs: int, on_progress: Callable[[Progress], None]
) -> Generator[Outcome]:
    """Yields the outcome of each folder as it finishes. Closing the generator stops the workers."""
    waiting = deque(folders)
    workers: list[_Worker] = []
    try:
        while waiting or workers:
            while waiting and len(workers) < jobs:
                workers.append(_Worker(options, waiting.popleft()))
            ready = wait([worker.pipe for worker in workers])
            for worker in [worker for worker in workers if worker.pipe in ready]:
                report = worker.receive()
                if isinstance(report, Progress):
                    on_progress(report)
                    continue
                yield report
                if waiting and worker.process.is_alive():
                    worker.assign(waiting.popleft())
                else:
                    workers.remove(worker)
                    worker.close()
    finally:
        for worker in workers:
            worker.pipe.close()
        for worker in workers:
            worker.close()


class _Worker:
    def __init__(self, options: Options, folder: Folder) -> None:
        context = multiprocessing.get_context("spawn")  # The progress bar has a thread, so forking is not safe.
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, options))
        # These signals often go to the whole process group. The worker ignores them, and its parent stops it.
        handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            self.process.start()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        far_end.close()
        self.assign(folder)

    def assign(self, folder: Folder) -> None:
        self._folder, self._activity = folder, ""
        with suppress(ConnectionError):  # `receive` reports the death.
            self.pipe.send(folder)

    def receive(self) -> Outcome | Progress:
        try:
            report: Outcome | Progress = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode or 0
            end = f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
            return Outcome(self._folder.name, Status.FAILED, f"its worker {end}{self._activity}")
        if isinstance(report, Progress):
            self._activity = f" after opening {report.file}"
        return report

    def close(self) -> None:
        self.pipe.close()
        self.process.join()


def _serve(pipe: Connection, options: Options) -> None:
    from sidecar.archive.folder import process  # Only workers import pyarrow, which is slow to load.

    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(process(pipe.recv(), options, pipe.send))
