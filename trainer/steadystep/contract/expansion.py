"""$(VAR) in commands and variables, as the kubelet treats it, but never beyond what a process can be given."""

import re
from collections.abc import Iterable, Mapping

# Linux's own limits, by default. References to references would otherwise make gigabytes of a few lines.
MAX_WORD = 128 * 2**10
MAX_TOTAL = 2 * 2**20

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


class TooLong(ValueError):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(f"{what} would be longer than {limit // 2**10} KiB, the limit, with each $(VAR) filled in")


def with_expanded(variables: Mapping[str, str], templates: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Add variables in turn, each of which may refer to those before it."""
    result, total = dict(variables), 0
    for name, template in templates:
        result[name] = expand(template, result, f"the variable {name[:100]}")
        if (total := total + len(result[name])) > MAX_TOTAL:
            raise TooLong("the variables together", MAX_TOTAL)
    return result


def expand_command(command: Iterable[str], variables: Mapping[str, str]) -> list[str]:
    words, total = [], 0
    for word in command:
        words.append(expand(word, variables))
        if (total := total + len(words[-1])) > MAX_TOTAL:
            raise TooLong("the command", MAX_TOTAL)
    return words


def expand(text: str, variables: Mapping[str, str], what: str = "an argument") -> str:
    """Fill in $(VAR) as the kubelet does: $$ is a dollar sign, and an unknown name stays as written."""
    growth = 0

    def value(found: re.Match[str]) -> str:
        nonlocal growth
        filled = "$" if found[1] is None else variables.get(found[1], found[0])
        if found.end() + (growth := growth + len(filled) - len(found[0])) > MAX_WORD:
            raise TooLong(what, MAX_WORD)
        return filled

    # Beyond the last parenthesis, the pattern would search to the end of the text from every `$(`.
    closed, parenthesis, rest = text.rpartition(")")
    result = _REFERENCE.sub(value, closed + parenthesis) + rest.replace("$$", "$")
    if len(result) > MAX_WORD:
        raise TooLong(what, MAX_WORD)
    return result


def escape(text: str) -> str:
    """Make text come out of `expand`, or the kubelet, unchanged."""
    return text.replace("$", "$$")
