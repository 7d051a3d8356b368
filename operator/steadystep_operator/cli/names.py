"""The shapes of Kubernetes' names."""

import re

from steadystep_operator.cli.errors import UsageError

DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
DNS_SUBDOMAIN = rf"{DNS_LABEL}(?:\.{DNS_LABEL})*"
LABEL_WORD = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"


def check_namespace(name: str, hint: str = "") -> None:
    if not re.fullmatch(DNS_LABEL, name):
        raise UsageError(f"--namespace: {name!r} is not the name of a namespace{hint}")
