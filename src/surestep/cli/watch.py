"""Run a PyTorch script unchanged, and tell of the mistakes in its training."""

import argparse
import builtins
import contextlib
import importlib.machinery
import importlib.util
import os
import shutil
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from surestep.cli.errors import CommandError, require_writable_log
from surestep.runtime.check_names import NAMES
from surestep.runtime.text import printable
from surestep.watch.options import Options
from surestep.watch.output import Output
from surestep.watch.start import watching

_WITH_A_VALUE = ("--log", "--ignore")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--strict] [--guard] [--log FILE] [--ignore CHECK] (SCRIPT | -m MODULE) [ARGUMENTS ...]"
    parser.allow_abbrev = False
    parser.add_argument("--strict", action="store_true", help="exit with code 1 if there is a finding")
    parser.add_argument("--guard", action="store_true", help="undo each step that is not finite")
    parser.add_argument("--log", type=Path, metavar="FILE", help="write a log for `surestep report`")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        choices=NAMES,
        metavar="CHECK",
        help="turn a check off; may be repeated",
    )


def split_arguments(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return our options, and the program with its own."""
    index = 0
    while index < len(arguments) and arguments[index].startswith("-") and not arguments[index].startswith("-m"):
        if arguments[index] == "--":
            return arguments[:index], arguments[index + 1 :]
        index += 2 if arguments[index] in _WITH_A_VALUE else 1
    return arguments[:index], arguments[index:]


def run(options: argparse.Namespace, program: Sequence[str], *, owns_the_process: bool) -> int:
    output = Output(sys.stderr)
    try:
        chosen = Options(options.guard, _checked_log(options.log, program), frozenset(options.ignore))
        with _process_restored(not owns_the_process), watching(chosen, output) as note_success:
            status = _run_program(program)
            if not status:
                note_success()
    except CommandError as error:
        print(f"surestep watch: {printable(str(error))}", file=sys.stderr)
        return 2
    output.print_summary()
    return status or int(options.strict and output.has_findings)


def _checked_log(log: Path | None, program: Sequence[str]) -> Path | None:
    if log is None:
        return None
    log = log.expanduser().absolute()  # The script may change its folder.
    if program and log.exists() and os.path.exists(program[0]) and log.samefile(program[0]):
        raise CommandError(f"--log would write into the script {program[0]}. Give --log another file.")
    require_writable_log(log)
    return log


@contextlib.contextmanager
def _process_restored(is_wanted: bool) -> Iterator[None]:
    """A process of the script's own stays as it is, for the script's threads and exit handlers."""
    main = sys.modules["__main__"]
    arguments = sys.argv
    path = list(sys.path)
    try:
        yield
    finally:
        if is_wanted:
            sys.modules["__main__"] = main
            sys.argv = arguments
            sys.path[:] = path


def _run_program(program: Sequence[str]) -> int:
    """Do what `python` does with these arguments, and return its exit status."""
    if program and program[0].startswith("-m") and program[0] != "-m":
        program = ["-m", program[0][2:], *program[1:]]
    if len(program) < 1 + (program[:1] == ["-m"]):
        raise CommandError("give a script to run, as in `surestep watch train.py`, or -m and a module.")
    if (name := program[program[0] == "-m"]) in _LAUNCHERS:
        raise CommandError(
            f"{name} trains in other processes, which would not be watched. Put it first, as in "
            "`torchrun --nproc-per-node=2 -m -- surestep watch train.py`."
        )
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None, __annotations__={})
    try:
        code = _load_module(main, *program[1:]) if program[0] == "-m" else _load_script(main, *program)
        sys.modules["__main__"] = main
        exec(code, vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except CommandError:
        raise
    except BaseException as error:
        sys.excepthook(type(error), error, _without_our_hooks(error))
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _put_first_on_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _installed_command(name: str) -> str | None:
    """Return the file of a command that pip has installed, such as `mace_run_train`."""
    if (file := shutil.which(name)) is None:
        return None
    with contextlib.suppress(OSError), open(file, "rb") as stream:
        if (line := stream.readline(1024)).startswith(b"#!") and b"python" in line:
            return file
    raise CommandError(f"{name} is no Python script. Give a Python file, or -m and a module.")


def _load_script(main: types.ModuleType, script: str, *arguments: str) -> types.CodeType:
    if Path(script).name.startswith("python") and shutil.which(script) and not script.endswith(".py"):
        raise CommandError(f"{script} is Python itself. Leave it out, as in `surestep watch train.py`.")
    if not os.path.exists(script):
        script = _installed_command(script) or script
    try:
        source = Path(script).read_bytes()
    except OSError as error:
        raise CommandError(
            f"cannot read {script}: {error.strerror}. Give a Python file, or -m and a module."
        ) from error
    file = os.path.join(os.getcwd(), script)
    sys.argv = [script, *arguments]
    _put_first_on_path(os.path.dirname(os.path.realpath(script)))
    vars(main).update(__file__=file, __loader__=importlib.machinery.SourceFileLoader("__main__", file))
    return compile(source, file, "exec", dont_inherit=True)


def _load_module(main: types.ModuleType, name: str, *arguments: str) -> types.CodeType:
    sys.argv = ["-m", *arguments]
    _put_first_on_path(os.getcwd())
    spec: Any = None
    try:
        if not name.startswith("."):
            spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # A package lacks one of its own imports.
            raise
    if spec is None or (code := spec.loader.get_code(spec.name)) is None:
        raise CommandError(f"there is no module {name} to run. Give -m a name that `python -m` takes.")
    sys.argv[0] = spec.origin
    vars(main).update(
        __file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader, __package__=spec.parent, __spec__=spec
    )
    return code


def _without_our_hooks(error: BaseException) -> types.TracebackType | None:
    """Return the traceback that the script would have had on its own."""
    kept = []
    entry = error.__traceback__
    while entry is not None:
        module = entry.tb_frame.f_globals.get("__name__", "")
        if not module.startswith((__name__, "surestep.watch.", "surestep.runtime.eager")):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = types.TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.__traceback__ = entry
    return entry
