"""Stores records under keys that are stated in a table, so that renaming a field cannot change a format."""

from collections.abc import Mapping
from typing import Any, TypeVar

_Record = TypeVar("_Record")


def as_stored(record: Any) -> dict[str, Any]:
    """Return a record's values by its class's `KEYS`, which maps each stored key to a field."""
    return {key: getattr(record, field) for key, field in record.KEYS.items()}


def from_stored(kind: type[_Record], state: Mapping[str, Any]) -> _Record:
    return kind(**{kind.KEYS[key]: value for key, value in state.items()})  # type: ignore[attr-defined]
