"""The reference of commands, from Typer's help text."""

import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

from clapboard.cli.app import build_app
from tools.reference.markdown import format_page, format_table

PLACEHOLDERS = {Path: "PATH", str: "TEXT", int: "INTEGER", float: "NUMBER"}
INTRODUCTION = """\
Every command prints its results to standard output, and its messages and progress to standard error. The exit status
is 0 on success, 2 for invalid input and 130 after Ctrl-C. It is 1 when `export` accepts no take, or when `check` or
`doctor` finds an error."""


def build_commands_page():
    """Return the text of docs/reference/cli.md."""
    commands = dict(_iter_commands(typer.main.get_command(build_app()), "clapboard"))
    rows = [
        (f"[`{name}`](#{name.replace(' ', '-')})", inspect.cleandoc(command.help).partition("\n\n")[0])
        for name, command in commands.items()
    ]
    sections = [block for name, command in commands.items() for block in _format_command(name, command)]
    return format_page("Commands", [INTRODUCTION, format_table(("Command", "Purpose"), rows), *sections])


def _iter_commands(group, prefix):
    """Yield (full name, command) for each command below `group`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _iter_commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def _format_command(name, command):
    parameters = [parameter for parameter in command.params if not parameter.hidden]
    arguments = [_format_syntax(parameter) for parameter in parameters if parameter.param_type_name == "argument"]
    rows = [
        (f"`{_format_syntax(parameter)}`", _format_default(parameter), parameter.help or "") for parameter in parameters
    ]
    return [
        f"## {name}",
        inspect.cleandoc(command.help),
        f"```\n{' '.join([name, *arguments, '[OPTIONS]'])}\n```",
        format_table(("Argument or option", "Default", "Meaning"), rows),
    ]


def _format_syntax(parameter):
    """Return how `parameter` is typed, such as `RECORDINGS...` or `--codec h264|av1`."""
    if parameter.param_type_name == "argument":
        name = parameter.name.upper() + ("..." if parameter.nargs == -1 else "")
        return name if parameter.required else f"[{name}]"
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    return f"{flags} {parameter.metavar or _format_value_type(parameter.type_descriptor.annotation)}"


def _format_value_type(annotation):
    """Return the placeholder of an option's value, given its type `annotation`."""
    if get_origin(annotation) is Literal:
        return "|".join(map(str, get_args(annotation)))
    return _format_value_type(get_args(annotation)[0]) if get_args(annotation) else PLACEHOLDERS[annotation]


def _format_default(parameter):
    if parameter.required:
        return "required"
    is_unset = parameter.default is False or parameter.default in (None, "")
    return "" if is_unset else f"`{parameter.default}`"
