import io
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from surestep.cli import demo_run, main
from tests.guard.test_all_or_nothing import handled


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_interrupted_demo_resumes_and_ends_the_same(monkeypatch, capsys):
    def interrupted(*arguments, loss=demo_run._loss, calls=[], **options):  # noqa: B006
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        calls.append(None)
        return loss(*arguments, **options)

    assert main(["demo", "--steps", "30"]) == 0
    whole = re.search("Held-out loss.*", capsys.readouterr().out)[0]
    monkeypatch.setattr(demo_run, "_loss", interrupted)
    with handled(signal.SIGINT, signal.default_int_handler):
        assert (main(["demo", "--steps", "30"]), main(["demo", "--steps", "30"])) == (130, 0)
    printed = capsys.readouterr()
    assert (whole in printed.out, "Resuming after step 3." in printed.err, os.listdir()) == (True, True, [])


def test_it_learns_and_survives_a_nan_and_a_wild_update(tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    assert main(["demo", "--log", str(log)]) == 0
    printed = "".join(capsys.readouterr())
    first, last = map(float, re.search(r"Held-out loss: (\S+) -> (\S+)", printed).groups())
    assert last <= 0.6 * first
    for expected in ("on purpose, and was skipped", "100/100", "Skipped steps: 1 of 100", "step 75 are back"):
        assert expected in printed
    rows = [json.loads(line) for line in log.read_text().splitlines() if "rollback" not in line]
    assert (len(rows), [row["step"] for row in rows if row["skipped"]]) == (100, [51])


def test_the_shortest_binary_file_works(tmp_path, capsys):
    (path := tmp_path / "[red]data").write_bytes(bytes(range(126, 256)) * 5)
    assert main(["demo", "--text", str(path), "--steps", "2"]) == 0
    assert "[red]data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text missing", "No such file"),
        ("--text .", "directory"),
        ("--text empty", "is empty"),
        ("--text short", "too short"),
        ("--steps 0", "1 or more"),
        ("--log .", "cannot write"),
        ("--text long --log long", "into the text"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, size in {"empty": 0, "short": 649, "long": 650}.items():
        (tmp_path / name).write_text("a" * size)
    assert main(["demo", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert (printed.out, len(printed.err.splitlines()), message in printed.err) == ("", 1, True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_told_once_and_the_demo_ends(tmp_path, capsys):
    assert main(["demo", "--steps", "2", "--log", "/dev/full", "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert printed.count("Could not write the log /dev/full: No space left on device.") == 1
    assert "Held-out loss" in printed


def test_an_unknown_backend_gets_one_line(monkeypatch, capsys):
    monkeypatch.setenv("SURESTEP_BACKEND", "nope")
    assert main(["demo"]) == 2
    assert "names no backend" in capsys.readouterr().err


def test_a_file_name_that_the_terminal_cannot_encode(tmp_path, monkeypatch):
    (path := tmp_path / "größe").write_bytes(bytes(range(256)) * 5)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["demo", "--text", str(path), "--steps", "2"]) == 0
    assert rb"gr\xf6\xdfe" in printed.getvalue()


@pytest.mark.parametrize("arguments", [["--help"], ["demo", "--help"], ["report", "--help"]])
def test_help_answers_without_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "surestep", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert ("usage: surestep" in run.stdout, "argparse" in imported, "torch" in imported) == (True, True, False)
