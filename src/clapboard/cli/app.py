"""The table of commands, and the conversion of errors to a message and an exit status."""

import io
import os
import sys
from collections.abc import Callable

import typer

from clapboard import __version__
from clapboard.cli.commands.arm import run_arm
from clapboard.cli.commands.cache import run_cache
from clapboard.cli.commands.calibrate import calibrate_app
from clapboard.cli.commands.check import run_check
from clapboard.cli.commands.console import run_console
from clapboard.cli.commands.correct import run_correct
from clapboard.cli.commands.demo import run_demo
from clapboard.cli.commands.doctor import run_doctor
from clapboard.cli.commands.drop import run_drop
from clapboard.cli.commands.export import run_export
from clapboard.cli.commands.import_ import run_import
from clapboard.cli.commands.init import run_init
from clapboard.cli.commands.inspect import run_inspect
from clapboard.cli.commands.mark import run_mark
from clapboard.cli.commands.merge import run_merge
from clapboard.cli.commands.push import run_push
from clapboard.cli.commands.record import run_record
from clapboard.cli.commands.repair import run_repair
from clapboard.cli.commands.replay import run_replay
from clapboard.cli.commands.review import run_review
from clapboard.cli.commands.rollout import run_rollout
from clapboard.cli.commands.trace import run_trace
from clapboard.common.runtime_tuning import skip_last_collection
from clapboard.errors import ClapboardError

# By the panel of `--help` that lists them. A command with subcommands is a Typer app.
COMMANDS: dict[str, dict[str, Callable[..., None] | typer.Typer]] = {
    "Record": {
        "demo": run_demo,
        "init": run_init,
        "doctor": run_doctor,
        "calibrate": calibrate_app,
        "record": run_record,
        "arm": run_arm,
        "mark": run_mark,
        "console": run_console,
    },
    "Inspect": {"inspect": run_inspect, "review": run_review, "correct": run_correct, "repair": run_repair},
    "Export": {
        "export": run_export,
        "merge": run_merge,
        "import": run_import,
        "check": run_check,
        "drop": run_drop,
        "trace": run_trace,
    },
    "Train and run": {"cache": run_cache, "push": run_push, "replay": run_replay, "rollout": run_rollout},
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"clapboard {__version__}")
        raise typer.Exit


def build_app(command_name: str | None = None) -> typer.Typer:
    """Build the Typer app. If `command_name` is a command, the app has only that one, and so starts sooner."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def parse_global_options(
        version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
    ) -> None:
        """Record robot teleoperation on ROS 2 and export it as aligned LeRobot datasets."""

    entries = {name: (panel, command) for panel, commands in COMMANDS.items() for name, command in commands.items()}
    for name in [command_name] if command_name in entries else entries:
        panel, command = entries[name]
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=panel)
        else:
            app.command(name, rich_help_panel=panel)(command)
    return app


def configure_process() -> None:
    """Apply the process-wide settings of the command. Call it before NumPy is imported."""
    skip_last_collection()
    # The matrices are small, so BLAS threads would only spin on the cores that the workers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Otherwise pydantic reads the entry points of every installed distribution.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # A task can contain characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def run_command(arguments: list[str]) -> None:
    """Run the command line `arguments`, and raise SystemExit with its status. Errors print without a traceback."""
    try:
        build_app(arguments[0] if arguments else None)(args=arguments, prog_name="clapboard")
    except (ClapboardError, OSError) as error:
        from clapboard.common.terminal_output import print_message

        print_message(f"Error: {error}", style="red")
        sys.exit(error.exit_status if isinstance(error, ClapboardError) else ClapboardError.exit_status)
