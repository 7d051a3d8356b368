"""Every class, function and member that a release's docs name can be called as it could then."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

from released.comparing import assert_kept
from released.releases import TODAY

PAGES = ("docs/your-script.md", "docs/frameworks.md")


def parameters(function):
    """Where each goes, and its default."""
    return {
        one.name: {
            "kind": one.kind.name,
            "position": position if one.kind < one.VAR_POSITIONAL else None,
            "default": "required" if one.default is one.empty and "VAR" not in one.kind.name else repr(one.default),
        }
        for position, one in enumerate(inspect.signature(function).parameters.values())
    }


def interface(tree, name, words):
    """The parameters of a function or a class, and of those of the class's members that are among the words."""
    with tree.imported():
        found = resolve_name(name)
        assert Path(inspect.getfile(found)).is_relative_to(tree.root)
    described = {name: parameters(found)}
    # Members that a framework's class passes down are not Steadystep's to keep.
    for owner in (one for one in reversed(getattr(found, "__mro__", ())) if one.__module__.startswith("steadystep")):
        for member in words & {*vars(owner), *inspect.get_annotations(owner)}:
            value = getattr(owner, member, None)
            described[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else "attribute"
    return described


def required(described):
    return {
        (name, parameter)
        for name, found in described.items()
        if found != "attribute"
        for parameter, facts in found.items()
        if facts["default"] == "required"
    }


def test_what_the_docs_name(release):
    text = "".join((release.root / page).read_text() for page in PAGES)
    names = {":".join(found) for found in re.findall(r"from (steadystep[\w.]*) import (\w+)", text)}
    names |= {f"steadystep:{found}" for found in re.findall(r"\bsteadystep\.([A-Z]\w*)", text)}
    words = set(re.findall(r"[.`]([a-z]\w*)", text))
    assert "steadystep:Run" in names

    for name in sorted(names):
        before, now = interface(release, name, words), interface(TODAY, name, words)
        assert_kept(before, now)
        assert required({member: now[member] for member in before}) == required(before)
