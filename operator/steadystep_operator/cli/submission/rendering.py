"""Manifests as YAML that kubectl reads back as the same values."""

from collections.abc import Iterable

import yaml

from steadystep_operator.api.model import Json
from steadystep_operator.api.parsing import Loader


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """PyYAML would leave 3e-4 and y bare, which kubectl takes for a number and a boolean."""
        resolvers = Loader.yaml_implicit_resolvers.get(data[:1], ())
        style = "|" if "\n" in data else '"' if any(pattern.match(data) for _, pattern in resolvers) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(objects: Iterable[Json]) -> str:
    return yaml.dump_all(list(objects), Dumper=_Dumper, sort_keys=False, width=120)
