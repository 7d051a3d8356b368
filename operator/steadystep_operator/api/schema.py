"""Turns a pydantic model into the structural OpenAPI schema that Kubernetes takes."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from steadystep_operator.api.model import Json

_MAX_INT64 = 2**63 - 1


def structural_schema(model: type) -> Json:
    schema = TypeAdapter(model).json_schema()
    definitions = schema.pop("$defs", {})
    for definition in (schema, *definitions.values()):
        definition.pop("description", None)  # a class's docstring is for those who read the source
    return _convert(schema, definitions)


def field_paths(schema: Json, prefix: str) -> Iterator[str]:
    """The dotted path of every field that is reached through objects alone."""
    for name, field in schema.get("properties", {}).items():
        yield f"{prefix}.{name}"
        yield from field_paths(field, f"{prefix}.{name}")


def _convert(source: Json, definitions: dict[str, Json]) -> Json:
    node = dict(source)
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = {**only, **node}
    if "$ref" in node:
        node = {**definitions[node.pop("$ref").rpartition("/")[2]], **node}
    node.pop("title", None)

    if "default" in node and node["default"] is None:
        del node["default"]
    elif isinstance(node.get("default"), dict):
        node["default"] = {}  # the API server then fills in each field's own default

    if node["type"] == "integer":
        node["format"] = "int64"
    if node.get("maximum") == _MAX_INT64:
        del node["maximum"]  # the server holds bounds as floats, and this one overflows on its way back
    if "const" in node:
        del node["const"]  # a format's version, of which a later release may write another
    if "exclusiveMinimum" in node:
        node["minimum"], node["exclusiveMinimum"] = node["exclusiveMinimum"], True

    others = node.pop("additionalProperties", False)
    if others is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        node["additionalProperties"] = _convert(others, definitions)
    if "items" in node:
        node["items"] = _convert(node["items"], definitions)
    if "properties" in node:
        node["properties"] = {name: _convert(field, definitions) for name, field in node["properties"].items()}
    return {key: node[key] for key in sorted(node, key=lambda key: (key != "description", key != "type"))}
