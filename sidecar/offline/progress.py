"""A progress bar for long files. It appears only if standard error is a terminal, and no records are printed there."""

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_AFTER_SECONDS = 1.0


class Bar:
    def __init__(self, total_bytes: int | None, beside_output: bool = True) -> None:
        wanted = total_bytes and sys.stderr.isatty() and not (beside_output and sys.stdout.isatty())
        self._total_bytes = total_bytes
        self._show_at = time.monotonic() + _AFTER_SECONDS if wanted else float("inf")
        self._progress: Progress | None = None

    def update(self, done_bytes: int) -> None:
        if self._progress is None and time.monotonic() >= self._show_at:
            from rich import console, progress  # slow to import, and most runs are over by now

            self._progress = progress.Progress(
                progress.BarColumn(),
                progress.DownloadColumn(binary_units=True),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._progress.add_task("", total=self._total_bytes)
            self._progress.start()
        if self._progress:
            self._progress.update(self._progress.task_ids[0], completed=done_bytes)

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
