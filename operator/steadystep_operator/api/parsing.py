"""Parses YAML and JSON into the values that kubectl would send to the API server."""

import codecs
import json
import re
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import yaml

MAX_FILE_BYTES = 3 * 2**20  # the most that the API server takes in one request
_MAX_VALUES = 100_000
_MAX_DEPTH = 100
_MAX_DIGITS = 1100  # in any base, more than the largest float has
_TAG = "tag:yaml.org,2002:"
_TOO_MANY = f"its keys and values are too many: over {_MAX_VALUES:,}, with each alias written out"
_TOO_DEEP = "its values are nested too deeply"
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPACE = re.compile(r"\s*")


class ManifestError(ValueError):
    """The bytes are not YAML or JSON that kubectl would take."""


def parse_manifests(data: bytes) -> list[Any]:
    """Every document, without its null fields, which the API server drops too."""
    text = _decode(data)
    try:
        documents, budget = _json_documents(text) or _yaml_documents(text), _Budget()
        return [_as_sent(document, budget, ()) for document in documents if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise ManifestError(f"{place}not valid YAML: {error.problem}{_invisible_cause(text, error)}") from None
    except RecursionError:
        raise ManifestError(_TOO_DEEP) from None
    except ManifestError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three: a tag on a wrong value
        raise ManifestError(f"not valid YAML: {str(error).splitlines()[0]}") from None


def path_of(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).removeprefix(".")


def _invisible_cause(text: str, error: yaml.MarkedYAMLError) -> str:
    lines = text.split("\n")[: error.problem_mark.line + 1] if error.problem_mark else [""]
    if re.match(" *\t", lines[-1]):
        return " (indent with spaces, not tabs)"
    if error.problem_mark and "Unicode character escape" in str(error.problem):
        before = "\n".join([*lines[:-1], lines[-1][: error.problem_mark.column]])
        return "".join(f" (a lone surrogate in {key})" for key in re.findall(r"(\w+):\s", before[-1000:])[-1:])
    if found := re.search("(?m)(^ *|:)\N{NO-BREAK SPACE}", text):
        line = text.count("\n", 0, found.end()) + 1
        return f" (line {line} has a no-break space; type a plain one)"
    return ""


def _decode(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ManifestError(f"line {line}: not valid text; save the file as UTF-8") from None
    if "\0" in text:
        raise ManifestError("not valid text; save the file as UTF-8")
    return text


def _json_documents(text: str) -> list[Any] | None:
    """JSON objects one after another. Anything else is left to the YAML parser."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=lambda digits: int(digits[:_MAX_DIGITS]))
    documents: list[Any] = []
    text, end = text.strip(), 0
    while text.startswith("{", end) and len(documents) <= _MAX_VALUES:
        try:
            document, end = decoder.raw_decode(text, end)
        except json.JSONDecodeError:
            return None
        documents.append(document)
        end = space.end() if (space := _SPACE.match(text, end)) else end
    return documents if end == len(text) or len(documents) > _MAX_VALUES else None


def _yaml_documents(text: str) -> list[Any]:
    """Measured first: libyaml recurses with no limit, and aliases let a small file stand for a huge one."""
    total, sizes, unclosed = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else isinstance(event, yaml.NodeEvent)
        if total > _MAX_VALUES or len(unclosed) > _MAX_DEPTH:
            raise ManifestError(_TOO_MANY if total > _MAX_VALUES else _TOO_DEEP)
    return list(yaml.load_all(text, Loader))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ManifestError(f"{name} is given twice")
        fields[name] = value
    return fields


@dataclass
class _Budget:
    values: int = _MAX_VALUES
    characters: int = MAX_FILE_BYTES


def _as_sent(value: Any, budget: _Budget, place: tuple[int | str, ...]) -> Any:
    budget.values -= 1
    if budget.values < 0 or len(place) > _MAX_DEPTH:
        raise ManifestError(_TOO_MANY if budget.values < 0 else _TOO_DEEP)
    if isinstance(value, dict):
        items = ((_as_sent(str(key), budget, place), item) for key, item in value.items() if item is not None)
        return {key: _as_sent(item, budget, (*place, key)) for key, item in items}
    if isinstance(value, list):
        return [_as_sent(item, budget, (*place, index)) for index, item in enumerate(value)]
    if isinstance(value, str):
        budget.characters -= len(value)
        if budget.characters < 0:
            limit = f"{MAX_FILE_BYTES // 2**20} MiB, the limit"
            raise ManifestError(f"{path_of(place)}: with each alias written out, the text is longer than {limit}")
        if _SURROGATE.search(value):
            raise ManifestError(f"{path_of(place)}: holds a lone surrogate, which is no character")
    if isinstance(value, int) and value.bit_length() > sys.float_info.max_exp:
        raise ManifestError(f"{path_of(place)}: the number is too large")
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)  # kubectl sends 1e5 as 100000
    return value


class Loader(yaml.CSafeLoader):
    """Resolves plain scalars as Go's YAML does: 3e-4 is a number, while 1:30 and dates are strings."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_TAG + "null", _TAG + "merge", _TAG + "bool")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._flattened: set[yaml.MappingNode] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Only until `<<` has been merged in is a key that comes twice a mistake."""
        seen: set[Hashable] = set()
        for key, _ in () if node in self._flattened else node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ManifestError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
                seen.add(key.value)
        self._flattened.add(node)
        super().flatten_mapping(node)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")[:_MAX_DIGITS]
        return int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)

    def construct_boolean(self, node: yaml.ScalarNode) -> bool:
        return {**self.bool_values, "y": True, "n": False}[node.value.lower()]


for _kind, _pattern, _first in (
    ("bool", r"[yYnN]", "yYnN"),
    ("int", r"[-+]?(0[0-7_]*|[1-9][0-9_]*|0x[0-9a-fA-F][0-9a-fA-F_]*|0o[0-7]+|0b[01]+)", "-+0123456789"),
    ("float", r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?", "-+.0123456789"),
    ("float", r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", "-+."),
):
    Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), list(_first))
Loader.add_constructor(_TAG + "int", Loader.construct_integer)
Loader.add_constructor(_TAG + "bool", Loader.construct_boolean)
