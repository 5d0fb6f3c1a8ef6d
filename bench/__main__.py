"""`make bench`: the figures of speed and memory, in one run, as Markdown."""

import compileall
import re
import statistics
from pathlib import Path

import click
import uvloop

import sidecar
from bench import bridges, budgets, footprint, growth, loads, node, retain, stress, teams, tenants, throughput
from bench.workload import CHUNK_RECORDS, Workload
from sidecar import kernel


async def _rounds(workload: Workload, only: str, repeat: int) -> dict[str, list[float]]:
    """Each round runs every case once, so that a machine whose speed drifts treats a case and its peer alike."""
    every_case = loads.cases(workload) + throughput.cases(workload) + bridges.cases(workload)
    cases = [case for case in every_case if re.search(only, case.name)]
    rates: dict[str, list[float]] = {case.name: [] for case in cases if case.can_run}
    for number in range(repeat):
        click.echo(f"round {number + 1} of {repeat}", err=True)
        for case in (case for case in cases if case.name in rates):
            rates[case.name].append(await case.run())
    print("| case | million records per CPU second | range |\n|---|--:|--:|")
    for case in cases:
        runs = [rate / 1e6 for rate in rates.get(case.name, ())]
        print(f"| {case.name} | {_spread(runs, 3) if runs else f'not run: {case.needs} is not installed |'} |")
    return rates


def _spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} | {min(values):.{digits}f} to {max(values):.{digits}f}"


async def _main(scale: float, only: str, repeat: int) -> None:
    records = max(int(1000 * scale), 1) * CHUNK_RECORDS
    rates = await _rounds(workload := Workload(records, records // 10), only, repeat)
    targets = loads.targets(workload) + throughput.TARGETS + bridges.TARGETS + bridges.slower_path(rates)
    compared = [target for target in targets if target[0] in rates and target[1] in rates]
    print("\n| case | against | ratio | range | target |\n|---|---|--:|--:|--:|")
    for ours, theirs, target in compared:
        ratios = [a / b for a, b in zip(rates[ours], rates[theirs], strict=True)]
        missed = ", MISSED" * (statistics.median(ratios) < target)
        print(f"| {ours} | {theirs} | {_spread(ratios, 2)} | {target:.2g}{missed} |", flush=True)
    print("\n| figure | measured | at most |\n|---|--:|--:|")
    measures = node.ALL | footprint.ALL | budgets.ALL | growth.ALL | stress.ALL | tenants.ALL | retain.ALL | teams.ALL
    for name, measure in measures.items():
        if re.search(only, name):
            async for figure in measure(scale):
                limit = f"{figure.at_most:g}{', MISSED' * (figure.value > figure.at_most)}" if figure.at_most else ""
                print(f"| {figure.name} | {figure.value:.3g} {figure.unit} | {limit} |", flush=True)


@click.command()
@click.option("--only", default="", metavar="REGEX", help="Only the cases whose names match.")
@click.option("--repeat", default=3, show_default=True, type=click.IntRange(1), help="Rounds of all the cases.")
@click.option("--scale", default=1.0, show_default=True, type=click.FloatRange(0.01, 2), help="Millions of records.")
def main(only: str, repeat: int, scale: float) -> None:
    """Measure the sidecar beside drain3, and each of fluent-bit, vector, otelcol-contrib and tenzir on PATH."""
    if kernel.NAME != "native":
        raise click.ClickException("the benchmark needs the native kernel; install Rust, then reinstall")
    compileall.compile_dir(Path(sidecar.__file__).parent, quiet=1)  # as installing does
    uvloop.run(_main(scale, only, repeat))


main()
