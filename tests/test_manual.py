"""The manual says what the code does: its examples run, its signatures match, and its links lead somewhere."""

import doctest
import inspect
import operator
import re
import runpy

import pytest
import torch

import surestep
from surestep.runtime.check_names import NAMES
from tests.support.manual import PAGES, ROOT, run_examples

PUBLIC = {name: getattr(surestep, name) for name in surestep.__all__ if name != "compat"}
PUBLIC["compat.MFPipelineWithLossScaleCell"] = surestep.compat.MFPipelineWithLossScaleCell


@pytest.mark.filterwarnings("ignore:GPU 0 was asked for")
@pytest.mark.parametrize("page", [page for page in PAGES if run_examples(page, dry=True)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        assert run_examples(page) > 0
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_are_documented(name):
    public = PUBLIC[name]
    methods = [
        m for key, m in inspect.getmembers(public, inspect.isfunction) if key[0] != "_" and "surestep" in m.__module__
    ]
    assert all(map(operator.attrgetter("__doc__"), [public, *methods]))
    for example in doctest.DocTestFinder(recurse=False).find(public):
        assert doctest.DocTestRunner().run(example).failed == 0
    signature = inspect.Signature() if name == "TrainingWarning" else inspect.signature(public)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    expected = (
        name
        if name in ("StepReport", "DivergenceError", "TrainingWarning")
        else name + str(inspect.Signature(parameters))
    )
    assert expected in " ".join((ROOT / "docs" / "api.md").read_text().split())


def test_the_readmes_table_is_what_its_script_prints(capsys):
    runpy.run_path(str(ROOT / "examples" / "what_goes_wrong.py"), run_name="__main__")
    (table,) = re.findall(r"^\| Input \|.*\n(?:\|.*\n)+", (ROOT / "README.md").read_text(), flags=re.MULTILINE)
    assert capsys.readouterr().out == table


def test_every_check_is_documented():
    table = re.findall(
        r"^\| (`\w+`(?:, `\w+`)*) \|.*\|.*\|$", (ROOT / "docs" / "checks.md").read_text(), flags=re.MULTILINE
    )
    assert sorted(re.findall(r"\w+", " ".join(table))) == sorted(NAMES)
