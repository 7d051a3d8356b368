"""$(VAR) in commands and variables, as the kubelet treats it."""

import re
from collections.abc import Iterable, Mapping

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


def with_expanded(variables: Mapping[str, str], templates: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Add variables in turn, each of which may refer to those before it."""
    result = dict(variables)
    for name, template in templates:
        result[name] = expand(template, result)
    return result


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Fill in $(VAR) as the kubelet does: $$ is a dollar sign, and an unknown name stays as written."""
    return _REFERENCE.sub(lambda found: "$" if found[1] is None else variables.get(found[1], found[0]), text)


def escape(text: str) -> str:
    """Make text come out of `expand`, or the kubelet, unchanged."""
    return text.replace("$", "$$")
