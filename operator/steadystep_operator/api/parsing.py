"""Parses YAML and JSON into the values that kubectl would send to the API server."""

import codecs
import json
import re
from collections.abc import Hashable, Iterator
from typing import Any

import yaml

_MAX_VALUES = 500_000  # aliases let a small file stand for a huge one
_MAX_DEPTH = 100
_TAG = "tag:yaml.org,2002:"


class ManifestError(ValueError):
    """The bytes are not YAML or JSON that kubectl would take."""


def parse_manifests(data: bytes) -> list[Any]:
    """Every document, without its null fields, which the API server drops too."""
    text = _decode(data)
    try:
        documents = _json_documents(text) or list(yaml.load_all(text, Loader))
        budget = iter(range(_MAX_VALUES))
        return [_as_sent(document, budget, depth=0) for document in documents if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise ManifestError(f"{place}not valid YAML: {error.problem}{_invisible_cause(text, error)}") from None
    except RecursionError:
        raise ManifestError("its values are nested too deeply") from None
    except ManifestError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three: a tag on a wrong value
        raise ManifestError(f"not valid YAML: {str(error).splitlines()[0]}") from None


def _invisible_cause(text: str, error: yaml.MarkedYAMLError) -> str:
    if repr("\t") in str(error.problem):
        return " (indent with spaces, not tabs)"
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
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    documents = []
    rest = text.strip()
    while rest.startswith("{"):
        try:
            document, end = decoder.raw_decode(rest)
        except json.JSONDecodeError:
            return None
        documents.append(document)
        rest = rest[end:].lstrip()
    return None if rest else documents


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ManifestError(f"{name} is given twice")
        fields[name] = value
    return fields


def _as_sent(value: Any, budget: Iterator[int], depth: int) -> Any:
    if depth > _MAX_DEPTH or next(budget, None) is None:
        raise ManifestError("its values are too many, or nested too deeply")
    if isinstance(value, dict):
        return {str(key): _as_sent(item, budget, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_sent(item, budget, depth + 1) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)  # kubectl sends 1e5 as 100000
    return value


class Loader(yaml.SafeLoader):
    """Resolves plain scalars as Go's YAML does: 3e-4 is a number, while 1:30 and dates are strings."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_TAG + "null", _TAG + "merge", _TAG + "bool")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: dict[Any, yaml.Node]) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ManifestError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
                seen.add(key.value)
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")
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
