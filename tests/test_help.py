"""`help()` explains every argument of each public function, class and method."""

import inspect
import re

import pytest

import surestep
from surestep.integrations import lightning, transformers

PUBLIC = {name: getattr(surestep, name) for name in surestep.__all__ if name != "compat"}
PUBLIC |= {f"compat.{name}": getattr(surestep.compat, name) for name in surestep.compat.__all__}
PUBLIC |= {"lightning.GuardCallback": lightning.GuardCallback, "transformers.GuardCallback": transformers.GuardCallback}


def package_of(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def public_methods(kind):
    """The hooks that Lightning or Trainer calls are not for the user, and torch documents its own methods."""
    frameworks = [base for base in kind.__mro__ if package_of(base) not in ("surestep", "torch", "builtins")]
    for name, method in inspect.getmembers(kind, inspect.isroutine):
        is_hook = any(hasattr(base, name) for base in frameworks)
        if (name == "__call__" or not name.startswith("_")) and package_of(method) == "surestep" and not is_hook:
            yield name, method


def unexplained(value):
    """Return the parameters that have no entry such as `name: text`, `**name: text` or `name, other: text`."""
    text = inspect.getdoc(value) or ""
    if inspect.isclass(value):
        if not any(package_of(maker) == "surestep" for maker in (value.__init__, value.__new__)):
            return []
        text += f"\n{inspect.getdoc(value.__init__)}"
    entries = re.findall(r"^ +((?:\*{0,2}\w+, )*\*{0,2}\w+): +\S", text, re.MULTILINE)
    explained = {"self", *re.findall(r"\w+", " ".join(entries))}
    return [name for name in inspect.signature(value).parameters if name not in explained]


@pytest.mark.parametrize("name", PUBLIC)
def test_help_explains_every_argument(name):
    value = PUBLIC[name]
    members = {name: value, **dict(public_methods(value) if inspect.isclass(value) else ())}
    assert [each for each, member in members.items() if not inspect.getdoc(member)] == []
    assert {each: missing for each, member in members.items() if (missing := unexplained(member))} == {}


def test_a_mere_mention_explains_nothing():
    def function(first, second, *rest, mentioned, empty):
        """Do something with `mentioned`.

        Args:
            first, second: Two things.
            *rest: More of them.
            empty:
        """

    assert unexplained(function) == ["mentioned", "empty"]
