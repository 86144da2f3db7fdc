"""A step's report, as people and loggers read it."""

import csv
import json

import pytest
import torch
from lightning.fabric.loggers import CSVLogger

from tests.support.steps import column, one_weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_as_dict_holds_plain_numbers(dtype):
    _, step = one_weight(dtype=dtype, loss_scale=8, local_norm=True)
    values = step(column(3, dtype=dtype)).as_dict()
    assert {type(value) for value in values.values()} == {float, bool}
    flags = {"overflow": False, "skipped": False}
    expected = {"loss": 3, "loss_scale": 8, "lr": 0.1, "grad_norm": 3, "local_norm/0": 3, **flags}
    assert json.loads(json.dumps(values)) == expected


def test_a_logger_takes_it(tmp_path):
    _, step = one_weight()
    logger = CSVLogger(tmp_path)
    for value in (2, torch.nan):
        logger.log_metrics(step(column(value)).as_dict(), step.steps)
    logger.save()
    rows = csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    assert [(row["loss"], row["skipped"]) for row in rows] == [("2.0", "False"), ("nan", "True")]


def test_it_prints_in_one_line():
    _, step = one_weight(loss_scale=2**20)
    expected = "StepReport(loss=0.33333, grad_norm=0.33333, lr=0.1, loss_scale=1048576, skipped=False, overflow=False)"
    assert str(step(column(1 / 3))) == expected
    assert "loss=nan" in f"{step(column(torch.nan))}"
