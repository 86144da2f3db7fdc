"""No input makes the command slow, or steers the terminal."""

import io
import json
import subprocess
import sys

import pytest

from surestep.cli import main, report
from surestep.cli.terminal import escaped_output
from tests.cli.test_report import SAMPLE, row
from tests.support.launch import environment

NAME = "a\x1b]0;title\x07\x1b[2J\x1b[31m\x9b\rb"

# The caps count from the end of the imports.
CAPPED = """
import resource, sys, time
from surestep.cli import log_reader, main
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 300 * 2**20,) * 2)
for path in sys.argv[1:]:
    began = time.process_time()
    print(main(["report", path]), time.process_time() - began < 3)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and sparse files")
def test_oversized_files_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    causes = "".join(row(step, skipped=True, cause=str(step)) for step in range(1, 30_000))
    cases = {
        "zeros": ("", "is a binary file: line 1 has over"),
        "text": ("a" * 1000, "line 1 has over"),
        "tail": (SAMPLE, "line 5 has over"),
        "blank": ("\n" * 200_000, "hold no row"),
        "foreign": (SAMPLE + "text\n" * 200_000, "hold no row"),
        "wide": (SAMPLE + ("a" * 2**20 + "\n") * 45, "hold no row"),
        "causes": (causes, "29,999 different causes"),
    }
    for name, (start, _) in cases.items():
        with (tmp_path / name).open("w") as file:
            file.write(start)
            if name != "causes":
                file.truncate(3 * 2**30)
    command = [sys.executable, "-c", CAPPED, *cases]
    run = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=120)
    assert run.stdout.splitlines() == ["2 True"] * len(cases), run.stderr
    for line, (_, message) in zip(run.stderr.splitlines(), cases.values(), strict=True):
        assert message in line


def assert_escaped(capsys):
    printed = "".join(capsys.readouterr())
    assert r"\x1b[2J" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["report", NAME], 0),
        (["report", NAME + "missing"], 2),
        (["report", NAME, "-o", NAME + ".doc"], 2),
        (["export", NAME, "out.safetensors"], 2),
        (["demo", "--text", NAME + "missing"], 2),
        (["demo", "--log", f"{NAME}/log"], 2),
    ],
    ids=ascii,
)
def test_a_paths_control_characters_are_escaped(tmp_path, monkeypatch, capsys, arguments, code):
    monkeypatch.chdir(tmp_path)
    (tmp_path / NAME).write_text(json.dumps({"step": 1, "loss": 1, "skipped": False}))
    assert main(arguments) == code
    assert_escaped(capsys)


def test_so_are_a_wrong_arguments(capsys):
    with pytest.raises(SystemExit):
        main(["doctor", NAME])
    assert_escaped(capsys)


def test_so_are_an_unforeseen_errors(monkeypatch, capsys):
    def fail(_):
        raise RuntimeError(NAME)

    monkeypatch.setattr(report, "run", fail)
    assert main(["report", "log"]) == 1
    assert_escaped(capsys)


def test_a_progress_bar_still_draws(monkeypatch):
    from rich.console import Console
    from rich.progress import Progress

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    with escaped_output(), Progress(console=Console(stderr=True, force_terminal=True)) as bar:
        bar.add_task("training")
        print("\x1bc", file=sys.stderr)
    shown = terminal.getvalue()
    assert ("\x1b[2K" in shown, "\x1bc" in shown, shown.count(r"\x1b")) == (True, False, 1)
