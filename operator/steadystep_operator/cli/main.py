"""The entry point. Commands import torch or kopf only once they need them."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from steadystep.contract.settings import SettingError
from steadystep_operator.api.jobfile import JobFileError
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.base.output import checked_output
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.commands.compare import compare
from steadystep_operator.cli.commands.doctor import doctor
from steadystep_operator.cli.commands.export import export
from steadystep_operator.cli.commands.fetch import fetch
from steadystep_operator.cli.commands.logs import logs
from steadystep_operator.cli.commands.operator import operator
from steadystep_operator.cli.commands.plan import plan
from steadystep_operator.cli.commands.plot import plot
from steadystep_operator.cli.commands.retry import retry
from steadystep_operator.cli.commands.run import run
from steadystep_operator.cli.commands.samples import samples
from steadystep_operator.cli.commands.simulate import simulate
from steadystep_operator.cli.commands.status import status
from steadystep_operator.cli.commands.submit import submit
from steadystep_operator.cli.examples import EXAMPLES, FIRST_STEPS, epilog

app = typer.Typer(
    no_args_is_help=True,
    epilog=epilog(FIRST_STEPS),
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    plan,
    run,
    submit,
    status,
    logs,
    fetch,
    retry,
    plot,
    compare,
    samples,
    export,
    doctor,
    simulate,
    operator,
):
    app.command(short_help=command.__doc__, epilog=epilog(EXAMPLES[command.__name__]))(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"steadystep {version('steadystep')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Elastic training: resize the job, not the experiment."""


def main() -> None:
    try:
        with checked_output():
            app()
    except (UsageError, JobFileError, SettingError) as mistake:
        print(f"error: {printable(str(mistake))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
