"""Sum up a run's log, and draw it."""

import argparse
import importlib.util
from pathlib import Path

from surestep.cli.errors import CommandError

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_INSTALL = 'The picture needs matplotlib: pip install "surestep[plot]"'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, metavar="LOG", help="the file that TrainStep(..., log=FILE) wrote")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="a .png, .svg, .pdf or .jpg file (default: LOG as .png)"
    )


def _destination(log: Path, output: Path | None) -> tuple[Path, str]:
    if output is None:
        output = log.with_suffix(".png") if log.is_file() else Path("report.png")
    if output.exists() and log.exists() and output.samefile(log):
        raise CommandError(f"the picture {output} would overwrite the log. Give -o another file.")
    if (file_format := output.suffix[1:].lower()) not in _FORMATS:
        raise CommandError(f"cannot draw to {output}. Give -o a name that ends in .png, .svg, .pdf or .jpg.")
    return output, file_format


def run(options: argparse.Namespace) -> int:
    from surestep.cli.log_reader import read_log
    from surestep.cli.summary import summary

    logged = read_log(options.log)
    output, file_format = _destination(options.log, options.output)
    print(summary(logged), flush=True)
    if importlib.util.find_spec("matplotlib") is None:
        if options.output is not None:
            raise CommandError(f"{output} was not written. {_INSTALL}")
        print(_INSTALL)
        return 0

    from surestep.cli.picture import render

    picture = render(logged, file_format)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(picture)
    except OSError as error:
        raise CommandError(f"cannot write {output}: {error.strerror}. Give -o another file.") from error
    print(f"{'Picture':<15}{output}")
    return 0
