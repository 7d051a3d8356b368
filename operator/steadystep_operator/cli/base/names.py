"""Checks a name that is given on the command line."""

import re

from steadystep_operator.api.names import DNS_LABEL
from steadystep_operator.cli.base.errors import UsageError


def check_namespace(name: str, hint: str = "") -> None:
    if not re.fullmatch(DNS_LABEL, name):
        raise UsageError(f"--namespace: {name!r} is not the name of a namespace{hint}")
