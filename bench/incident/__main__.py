"""`python -m bench.incident`: whether `condense` changes the answers that a recorded incident's logs give."""

import asyncio
import json
import shutil
from pathlib import Path

import click

from bench.incident import questions, recording
from bench.incident import record as recorder
from sidecar import kernel
from sidecar.config.convert import OptionError
from sidecar.text import table

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group(invoke_without_command=True)
@click.option("--recording", "path", type=_FILE, help="Another recording to replay.")
@click.option("--options", type=json.loads, default="{}", metavar="JSON", help="Options for the rule.")
@click.pass_context
def main(context: click.Context, path: Path | None, options: object) -> None:
    """Replay a payment incident through `condense`, and ask the same questions of its input and its output."""
    if context.invoked_subcommand:
        return
    if not isinstance(options, dict):
        raise click.BadParameter("it must be a JSON object", param_hint="--options")
    try:
        answers = list(questions.ask(recording.read(path or recording.COMMITTED), options))
    except OptionError as error:
        raise click.BadParameter(str(error), param_hint="--options") from None
    rows = [(*answer[:-1], "" if answer.met else "MISSED") for answer in answers]
    print(*table([("source", "question", "truth", "answer", "target", ""), *rows], 2), sep="\n")
    print(f"\n{sum(answer.met for answer in answers)} of {len(answers)} targets met, on the {kernel.NAME} kernel.")


@main.command()
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path), default=recording.COMMITTED)
@click.option("--seconds", type=click.IntRange(1, 3600), default=600, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--jdbc", type=_FILE, default="/usr/share/java/postgresql.jar", help="Postgres's JDBC driver.")
def record(path: Path, seconds: int, seed: int, jdbc: Path) -> None:
    """Record a new incident to PATH, with nginx, Postgres, Node, a JDK and Fluent Bit."""
    if missing := [program for program in recorder.PROGRAMS if not shutil.which(program)]:
        raise click.ClickException(f"not on PATH: {', '.join(missing)}")
    recording.write(asyncio.run(recorder.record(seconds, seed, jdbc.resolve())), path)


if __name__ == "__main__":
    main()
