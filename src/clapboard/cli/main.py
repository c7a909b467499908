"""The entry point of the `clapboard` command."""

import sys

INTERRUPTED_STATUS = 130


def main(arguments: list[str] | None = None) -> None:
    """Run the command line `arguments`, by default the process's, and exit with the command's status."""
    try:
        # Imported here, so that Ctrl-C during start-up also exits without a traceback.
        from clapboard.cli.app import configure_process, run_command

        configure_process()
        run_command(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)
