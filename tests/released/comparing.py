"""Today's code may add to what a release had. It may not drop or change any of it."""


def leaves(value, path=""):
    """Every plain value in a document, by its path."""
    if not value or not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, item in items for where, leaf in leaves(item, f"{path}/{key}").items()}


def assert_kept(before, now):
    before, now = leaves(before), leaves(now)
    changes = [
        f"{path} was {value!r}, and is {repr(now[path]) if path in now else 'gone'}"
        for path, value in before.items()
        if path not in now or now[path] != value
    ]
    assert not changes, "\n".join(changes)
