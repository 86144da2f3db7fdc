"""The `surestep` command."""

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence

from surestep.cli import demo, doctor, export, report, watch
from surestep.cli.errors import CommandError
from surestep.cli.terminal import escaped_output
from surestep.runtime.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    if given[:1] == ["watch"]:  # The script's arguments, streams and exceptions are its own.
        own, program = watch.split_arguments(given[1:])
        with escaped_output():
            options = _parser().parse_args(["watch", *own])
        return watch.run(options, program, owns_the_process=arguments is None)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name may hold what the terminal's encoding cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    with escaped_output():
        return _run(_parser().parse_args(given))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="surestep", description="A training step that cannot silently go wrong.")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (watch, demo, report, export, doctor):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _run(options: argparse.Namespace) -> int:
    try:
        code = int(options.run(options))
        print(end="", flush=True)  # Otherwise a closed pipe would show only as Python exits.
        return code
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CommandError, OSError) as error:
        print(f"surestep {options.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python would print it unescaped.
        traceback.print_exc()
        return 1
