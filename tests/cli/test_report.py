import gzip
import io
import json
import math
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surestep.cli import log_reader, main, picture
from surestep.cli.log_reader import read_log
from surestep.cli.summary import CAUSES, summary
from tests.support.steps import column, one_weight

SAMPLES = Path(__file__).parents[1] / "samples"
SAMPLE = (SAMPLES / "log_v1.jsonl").read_text()
SUMMARY = """\
Steps          4 (1 to 4)
Skipped        3 (75%), at most 3 in a row; the log ends on 3 skips
               non-finite loss: 1, at step 2
               gradient spike: 1, at step 3
               nothing counted: 1, at step 4
Loss           first 1, last 1, lowest 1 at step 1
Gradient norm  median 1, highest 1 at step 1
Clipped        0 of 1 applied step; limit 2 throughout
Loss scale     1 throughout
Learning rate  0.1 throughout"""


def row(step, **values):
    fields = {"loss": 1.0, "overflow": False, "skipped": False, "loss_scale": 1.0, "lr": 0.1, "grad_norm": 1.0}
    return json.dumps({"step": step, **fields, **values}) + "\n"


def record(step, /, **values):
    return json.dumps({"step": step, "record": values, "version": 1}) + "\n"


def warning(message, check="check"):
    return [{"check": check, "message": message}]


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content, name="run.jsonl"):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Path(name)

    return write


@pytest.mark.parametrize(
    ("arguments", "name", "start"),
    [([], "run.png", b"\x89PNG"), (["-o", "new/run.SVG"], "new/run.SVG", b"<?xml")],
)
def test_the_stored_sample_is_summed_up_and_drawn(log, capsys, arguments, name, start):
    assert main(["report", str(log(SAMPLE)), *arguments]) == 0
    assert capsys.readouterr().out == f"{SUMMARY}\nPicture        {Path(name)}\n"
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n", " \n\t\n\n"])
def test_line_ends_marks_and_blank_lines_change_nothing(log, encoding, end):
    for text in (end + SAMPLE.replace("\n", end), SAMPLE.strip().replace("\n", end)):
        assert summary(read_log(log(text.encode(encoding)))) == SUMMARY


def test_a_row_torn_at_any_byte_costs_only_itself(log):
    first, second, third = row(1), row(2, loss=7.0), row(2, loss=3.0)
    for length in range(1, len(second) - 1):
        torn = first + second[:length]
        for text, losses in ((torn, [1]), (f"{torn}\n{third}", [1, 3]), (torn + third, [1, 3])):
            run = read_log(log(text))
            assert (run.columns["loss"].tolist(), run.ignored_lines) == (losses, [2])


def test_foreign_lines_are_named_and_replace_no_row(log):
    text = "Loading…\n" + row(1) + row(2) + '{"step": 1, "eval_loss": 5}\n' + "\0" * 9 + row(3) + "\ufeff" + row(9)
    printed = summary(read_log(log(text)))
    assert "4 (1 to 9); 5 between them not in the log" in printed
    assert printed.endswith("on lines 1, 4, 5")


def test_a_really_resumed_run_drops_its_abandoned_future(log):
    _, step = one_weight(log="run.jsonl")
    for number, value in enumerate([1, 1, 1, math.nan, 1, 1], start=1):
        step(column(value))
        if number == 2:
            step.save("checkpoint")
    with open("run.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    _, step = one_weight(log="run.jsonl")
    step.load("checkpoint")
    step(column(2))
    run = read_log(Path("run.jsonl"))
    assert (run.columns["loss"].tolist(), run.causes) == (pytest.approx([1, 0.9, 1.6]), {})
    assert "at step 3, replacing 4 earlier rows" in summary(run)


@given(st.lists(st.tuples(st.integers(1, 8), st.sampled_from([None, "loss", "spike"]), st.booleans()), min_size=1))
def test_the_rows_that_stand_are_those_of_a_replay(tmp_path_factory, entries):
    standing, text = [], ""
    for index, (step, cause, torn) in enumerate(entries):
        standing = [entry for entry in standing if entry[0] < step] + [(step, index, cause)]
        text += row(step, loss=index, skipped=bool(cause), cause=cause) + '{"st\n' * torn
    (path := tmp_path_factory.getbasetemp() / "replay.jsonl").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_reader, "_BLOCK_LINES", 3)
        run = read_log(path)
    causes = [next((cause for cause, mask in run.causes.items() if mask[i]), None) for i in range(len(run.skipped))]
    assert list(zip(run.columns["step"], run.columns["loss"], causes, strict=True)) == standing


def test_an_unprintable_cause_is_escaped(tmp_path, capsys):
    (path := tmp_path / "odd.jsonl").write_text(row(1, skipped=True, cause="a\ud800\n"))
    assert main(["report", str(path)]) == 0
    assert "a\\ud800\\n: 1, at step 1" in capsys.readouterr().out


def test_rows_of_only_the_reports_fields_get_their_causes(log):
    def loss_fn(model, x):
        return model(x).sqrt().sum(), (x != 5).sum()

    _, step = one_weight(loss_fn, spike_threshold=10)
    reports = [step(column(value)).as_dict() for value in (1, math.nan, 0, 1e6, 5)]
    run = read_log(log("".join(json.dumps({"step": i, **report}) + "\n" for i, report in enumerate(reports))))
    found = {cause: np.flatnonzero(mask).tolist() for cause, mask in run.causes.items()}
    assert found == {"loss": [1], "gradient": [2], "spike": [3], "empty": [4]}
    assert "Clipped" not in summary(run)


def test_the_summary_counts_clipped_steps_and_leaves_skipped_values_out(log):
    values = [(4, 3, False), (-9, 99, True), (1, 0.5, False), (2, 2, False)]
    rows = (row(i, loss=loss, grad_norm=g, skipped=s, max_grad_norm=1) for i, (loss, g, s) in enumerate(values, 1))
    printed = summary(read_log(log("".join(rows))))
    for expected in ("first 4, last 2, lowest 1 at step 3", "median 2, highest 3 at step 1", "2 of 3 applied steps"):
        assert expected in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\ufeff\n \n", "is empty"),
        ('{"step": 1, "lo', "no complete row"),
        ("step,loss\n1,2.5\n", "line 1 is not a JSON object, but 'step,loss'"),
        ('\n{"text": "a data set"}\n', "line 2 has no 'loss' or 'skipped' or 'step'"),
        (json.dumps(json.loads(row(1)), indent=2), "not a JSON object"),
        (f"[\n{row(1)},{row(2)}]", "a JSON array"),
        pytest.param('{"a":' * 100_000 + "\n1", "not a JSON object", id="deep"),
        pytest.param((SAMPLES / "checkpoint_v1.pt").read_bytes(), "a checkpoint", id="checkpoint"),
        pytest.param(gzip.compress(SAMPLE.encode()), "gzip", id="gzip"),
        pytest.param(bytes(range(256)), "binary", id="binary"),
        (row(1) + row(2, version=2), "version 2 on line 2"),
        ('{"version": 3, "at": 1}\n', "Upgrade surestep"),
        (row(1) + row(2, lr=[0.1, 0.2]), "[0.1, 0.2] as 'lr' on line 2"),
        (row(1) + row(1.5), "1.5 as 'step' on line 2"),
        (row(None), "None as 'step' on line 1"),
        (record(0, a=1), "no complete row"),
        (record(0, a=1) + '{"step": 1, "lo', "no complete row"),
        (row(1) + record(None, a=1), "None as 'step' on line 2"),
        (row(1) + record(1, a="0.3"), "'0.3' as 'a' on line 2"),
        (row(1) + '{"step": 1, "record": 3}', "3 as 'record' on line 2"),
        (row(1) + '{"step": 1, "record": 3, "version": 2}', "version 2 on line 2"),
        (row(1, metrics=[1]), "[1] as 'metrics' on line 1"),
        (row(1, metrics={"a\n": [1]}), "[1] as 'a\\n' on line 1"),
        pytest.param(row(1, metrics={"a": 10**400}), "as 'a' on line 1", id="huge"),
        (row(1, warnings="text"), "'text' as 'warnings' on line 1"),
        (row(1, warnings=warning(None)), "as 'warnings' on line 1"),
    ],
)
def test_another_kind_of_file_gets_one_line(log, capsys, content, message):
    assert main(["report", str(log(content))]) == 2
    printed = capsys.readouterr()
    assert (printed.out, len(printed.err.splitlines())) == ("", 1)
    assert message in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "No such file"),
        (".", "cannot read"),
        ("run.jsonl -o run.jsonl", "overwrite the log"),
        ("run.jsonl -o link.png", "overwrite the log"),
        ("log.png", "overwrite the log"),
        pytest.param(f"run.jsonl -o {'x' * 300}.png", "too long", id="long name"),
        ("run.jsonl -o run.doc", "ends in .png"),
        ("run.jsonl -o run.jsonl/run.png", "cannot write"),
    ],
)
def test_bad_paths_get_one_line_and_the_log_survives(log, capsys, arguments, message):
    logs = [log(SAMPLE), log(SAMPLE, "log.png")]
    Path("link.png").hardlink_to("run.jsonl")
    assert main(["report", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_text() for path in logs] == [SAMPLE] * 2


def test_a_closed_pipe_ends_it_quietly(log):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "surestep", "report", str(log(SAMPLE))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, env=environment, stdout=writer, stderr=subprocess.PIPE, timeout=300)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")


@pytest.mark.parametrize(("arguments", "code"), [([], 0), (["-o", "run.png"], 2)])
def test_without_matplotlib_it_still_sums_up(log, capsys, monkeypatch, arguments, code):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["report", str(log(SAMPLE)), *arguments]) == code
    printed = capsys.readouterr()
    assert printed.out.startswith(SUMMARY)
    assert 'pip install "surestep[plot]"' in printed.out + printed.err


def test_a_long_run_is_thinned_without_losing_an_outlier_or_a_skip(log):
    special = {7_001: {"loss": 9.0}, 12_345: {"skipped": True, "cause": "spike", "grad_norm": 50.0}}
    text = "".join(row(step, max_grad_norm=2, **special.get(step, {})) for step in range(1, 20_001))
    skips, loss, norm, scale, rate = picture.draw(read_log(log(text))).axes
    assert [label.get_text() for label in skips.get_yticklabels()] == ["gradient spike (1)"]
    assert skips.lines[0].get_xdata().tolist() == [12_345]
    assert len(loss.lines[0].get_xdata()) <= 1000
    assert loss.collections[0].get_paths()[0].vertices[:, 1].max() == 9
    assert [set(line.get_ydata()) for line in norm.lines] == [{1}, {2}, {50}]
    assert np.allclose(scale.lines[0].get_ydata(), 1) and np.allclose(rate.lines[0].get_ydata(), 0.1)


LARGEST = torch.finfo(torch.float64).max


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        row(1, loss=None, grad_norm=None, lr=None, loss_scale=None, skipped=True, cause="$\\new$"),
        row(0, loss=0, grad_norm=0, lr=0, loss_scale=0) + row(10**15, loss=-1, grad_norm=0, lr=math.inf),
        row(1, loss=LARGEST, grad_norm=LARGEST) + row(2, loss=5e-324, grad_norm=LARGEST, loss_scale=5e-324),
        row(1, metrics={"a": LARGEST, "b": None}) + row(2, metrics={"a": -LARGEST, "b": math.inf}) + record(9, c=0),
    ],
    ids=["nothing finite", "zeros", "extremes", "figures"],
)
def test_odd_values_are_drawn_without_a_warning(log, text):
    assert main(["report", str(log(text))]) == 0
    assert Path("run.png").stat().st_size > 10_000


def test_a_real_runs_metrics_records_and_warnings_are_shown(log):
    _, step = one_weight(lambda model, x: {"loss": model(x.mul_(1)).mean(), "size": x.sum()}, log="run.jsonl")
    step.record(held_out=9)
    for value in (1, 2):
        step(column(value))
        step.record(held_out=4 * value)
    printed = summary(read_log(Path("run.jsonl")))
    assert all(
        words in printed for words in ("size", "first 1, last 2", "held_out", "first 9, last 8", "wrote to argument 1")
    )
    assert "Ignored" not in printed and "Resumed" not in printed


def test_validation_figures_are_summed_up_and_drawn(log):
    losses = {2: 0.9, 4: 0.5, 6: 0.7}
    text = "".join(
        row(step) + (record(step, val_loss=losses[step], val_accuracy=step / 10) if step in losses else "")
        for step in range(1, 7)
    )
    run = read_log(log(text))
    assert summary(run).splitlines()[-2:] == [
        "Recorded       val_loss: first 0.9, last 0.7, range 0.5 to 0.9; lowest at step 4",
        "               val_accuracy: first 0.2, last 0.6, range 0.2 to 0.6",
    ]
    figure = picture.draw(run)
    assert titles(figure)[-2:] == ["Recorded: val_loss", "Recorded: val_accuracy"]
    assert figure.axes[-2].lines[0].get_xydata().tolist() == [[2, 0.9], [4, 0.5], [6, 0.7]]


def test_a_first_line_in_brackets_is_no_json_array(log):
    assert read_log(log("[{0}] started\n" + row(1))).ignored_lines == [1]


def test_the_stored_sample_with_figures_is_summed_up_and_drawn(monkeypatch):
    monkeypatch.delattr(log_reader, "_parse_apart")
    run = read_log(SAMPLES / "log_v1_with_figures.jsonl")
    assert summary(run).splitlines()[-4:] == [
        "Metrics        pde: first 0.5, last 0.125, range 0.125 to 0.5",
        "               accuracy: 0.75 at step 3; 1 not finite",
        "Recorded       val_loss: first 2, last 0.3, range 0.3 to 2",
        "Warnings       eval_mode at step 1: The model is in eval mode.",
    ]
    figure = picture.draw(run)
    strip, *_, recorded = figure.axes
    assert titles(figure)[5:] == ["Metric: pde", "Metric: accuracy", "Recorded: val_loss"]
    assert [label.get_text() for label in strip.get_yticklabels()] == ["non-finite weights (1)", "warning (1)"]
    assert [line.get_xdata().tolist() for line in (*strip.lines, *recorded.lines)] == [[2], [1], [0, 2, 4]]
    assert recorded.lines[0].get_marker() == "o" and recorded.get_xlim()[0] < 0


def test_each_cause_has_a_style():
    assert picture._STYLES.keys() == CAUSES.keys()


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from(["applied", "skipped", "record"]), st.sampled_from("ab"))))
def test_the_figures_and_warnings_that_stand_are_those_of_a_replay(tmp_path_factory, entries):
    if all(kind == "record" for _, kind, _ in entries):
        entries = [*entries, (3, "applied", "a")]
    standing, text = [], ""
    for index, (step, kind, name) in enumerate(entries):
        if kind == "record":
            text += record(step, **{name: index})
        else:
            standing = [entry for entry in standing if entry[0] < step]
            text += row(step, skipped=kind == "skipped", metrics={name: index}, warnings=warning(name))
        standing.append((step, index, kind, name))
    (path := tmp_path_factory.getbasetemp() / "figures.jsonl").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_reader, "_BLOCK_LINES", 3)
        run = read_log(path)
    for wanted, figures in (("applied", run.metrics), ("record", run.recorded)):
        expected = {}
        for step, index, kind, name in sorted(standing):
            if kind == wanted:
                expected.setdefault(name, []).append((step, index))
        assert {name: list(zip(*series, strict=True)) for name, series in figures.items()} == expected
    assert run.warnings == {("check", name): step for step, _, kind, name in standing[::-1] if kind != "record"}
    steps = [step for step, kind, _ in entries if kind != "record"]
    assert (len(run.resumed_at), run.ignored_lines) == (np.sum(np.diff(steps) <= 0), [])


def test_a_nested_line_that_follows_a_tear_is_kept(log):
    nested = row(2, metrics={"step": 3}, warnings=warning('{"step": {'))
    for length in range(1, len(nested) - 1):
        run = read_log(log(row(1) + nested[:length] + nested + nested[:length] + record(2, step=4)))
        assert (list(run.metrics), list(run.recorded), run.ignored_lines) == (["step"], ["step"], [2, 3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("encoding", "shown"), [("utf-8", "λ损"), ("ascii", "\\u03bb\\u635f")])
def test_a_users_text_stays_text(log, monkeypatch, encoding, shown):
    name = "$\\new$\x1b[2J\ud800\nλ损"
    path = log(row(1, metrics={name: 1, "": 2}, warnings=warning(name * 50, name)) + record(1, **{"W" * 5000: 1}))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(["report", str(path)]) == 0
    sys.stdout.seek(0)
    assert sys.stdout.read().count(f"$\\new$\\x1b[2J\\ud800\\n{shown}") == 52
    assert titles(picture.draw(read_log(path)))[5] == "Metric: $\\new$\\x1b[2J\\ud800\\nλ\\u635f"


def test_a_new_name_in_every_row_costs_little_and_few_are_drawn(log):
    path = log("".join(row(step, metrics={f"m{step}": 1}) for step in range(3000)) + record(2999, val=1))
    tracemalloc.start()
    run = read_log(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 3000  # Columns would take eight times this.
    assert "m2999: 1 at step 2999" in summary(run)
    figure = picture.draw(run)
    assert titles(figure)[5:] == [*(f"Metric: m{step}" for step in range(7)), "Recorded: val"]
    assert figure.get_supxlabel().startswith("2,993 more")


def test_a_run_that_saw_no_loss_has_no_loss_panel_and_blames_no_loss(log):
    run = read_log(log(row(1, loss=None) + row(2, loss=None, skipped=True, overflow=True)))
    assert list(run.causes) == ["gradient"]
    assert "Loss           not logged" in summary(run)
    assert titles(picture.draw(run))[1:] == ["Gradient norm", "Loss scale", "Learning rate"]
