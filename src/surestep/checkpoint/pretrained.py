"""Finds a model's tensors in safetensors files, and reads only those that are asked for."""

import collections
import contextlib
import copy
import functools
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
Readers = Mapping[str, Callable[[], Tensor]]


class Found(NamedTuple):
    tensors: dict[str, Tensor]  # They may be views of the files.
    unused: list[str]  # What the files hold and the whole model does not.


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = [path / name for name in (_SINGLE, _INDEX) if (path / name).exists()]
        found = found[:1] or sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            raise FileNotFoundError(f"{path} holds no {_SINGLE} and no {_INDEX}. Give the path of the file to load.")
        (path,) = found
    if not path.exists():
        raise FileNotFoundError(
            f"There is no {path}. Give a safetensors file, an index or their folder. For a model on the Hub, "
            "huggingface_hub.snapshot_download(name) returns that."
        )
    if path.suffix != ".json":
        return [path]
    try:
        return [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f'{path} is no safetensors index, whose "weight_map" gives each tensor\'s file.') from error


def readers_of(path: Path, open_files: contextlib.ExitStack) -> Readers:
    readers: dict[str, Callable[[], Tensor]] = {}
    for file in _files(path):
        try:
            opened = open_files.enter_context(safe_open(file, "pt"))
        except SafetensorError as error:
            raise ValueError(f"{file} is no safetensors file, or is damaged: {error}.") from error
        readers |= {name: functools.partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118
    return readers


def find(readers: Readers, wanted: Collection[str], whole: Collection[str], pretrained: Any) -> Found:
    """Read the `wanted` ones of the `whole` model's names. `pretrained` is that model, if it is Hugging Face's."""
    prefix = f"{getattr(pretrained, 'base_model_prefix', '')}."  # A file of the model without its head lacks it.
    names = {key: prefix + key if key not in whole and prefix + key in whole else key for key in readers}
    tensors = {name: readers[key]() for key, name in names.items() if name in wanted}
    others = {key: readers[key] for key, name in names.items() if name not in whole}
    if pretrained is None or not others:
        return Found(tensors, list(others))
    converted = _converted(others, wanted, whole, pretrained)
    return Found(converted.tensors | tensors, converted.unused)


def _converted(readers: Readers, wanted: Collection[str], whole: Collection[str], pretrained: Any) -> Found:
    """From version 5 on, transformers renames and joins some tensors as it loads them, such as Mixtral's experts."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
    except ImportError:
        return Found({}, list(readers))
    rules = get_model_conversion_mapping(pretrained)
    joins = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in joins for pattern in rule.source_patterns}
    found = Found({}, [])
    sources = collections.defaultdict(list)
    names = dict.fromkeys(whole, True)
    for key in sorted(readers, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, joins, pretrained.base_model_prefix, names)
        if name not in whole:
            found.unused.append(key)
        elif name in wanted:
            sources[name].append((key, pattern))
    for name, ((first_key, first_pattern), *_) in sources.items():
        if first_pattern is None:
            found.tensors[name] = readers[first_key]()
            continue
        rule = copy.deepcopy(by_pattern[first_pattern])
        for key, pattern in sources[name]:
            rule.add_tensor(name, key, pattern, readers[key])
        joined = rule.convert(name, model=pretrained, config=pretrained.config)
        found.tensors.update({key: value[0] if isinstance(value, list) else value for key, value in joined.items()})
    return found
