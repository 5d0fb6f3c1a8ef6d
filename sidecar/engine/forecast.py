"""What a pipeline would send if its dry runs were live."""

from collections.abc import Iterable

from sidecar.engine.stage import Stage
from sidecar.engine.stats import Traffic


class Forecast:
    """A rule in a dry run passes all its records, so the rules after it may save the same bytes again.

    The forecast counts no saving twice. It takes the dry run that adds most to what the later rules really save. That
    is exact for one dry run with no rule after it, and otherwise errs towards saving too little.
    """

    def __init__(self, stages: list[Stage]) -> None:
        self.stages = stages
        self.traffic = Traffic()  # the pipeline adds to it
        self._emitted_bytes = self._forecast_bytes = 0  # as far as they have been counted
        for stage in stages:
            stage.saved_bytes = 0

    def add_to(self, counters: Iterable[Traffic]) -> None:
        """Count what has happened since the last call."""
        best_bytes = later_bytes = 0
        for stage in reversed(self.stages):
            if stage.options.dry_run:
                best_bytes = max(best_bytes, stage.saved_bytes - later_bytes)
            else:
                later_bytes += stage.saved_bytes
        emitted_bytes = self.traffic.emitted_bytes
        forecast_bytes = max(emitted_bytes - best_bytes, self._forecast_bytes)  # a counter never falls
        for traffic in counters:
            traffic.dry_run_emitted_bytes += emitted_bytes - self._emitted_bytes
            traffic.dry_run_forecast_bytes += forecast_bytes - self._forecast_bytes
        self._emitted_bytes, self._forecast_bytes = emitted_bytes, forecast_bytes
