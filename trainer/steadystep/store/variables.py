"""Refuses the values of a store's variables on which its client would crash."""

import re
from collections.abc import Mapping

from steadystep.contract.settings import SettingError

PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}

_ENDPOINT = re.compile(r"AWS_ENDPOINT(_URL(_S3)?)?|AZURE_(STORAGE_)?ENDPOINT|GOOGLE_BASE_URL")
_ADDRESS = re.compile(r"(?i)https?://([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?(/[!-~]*)?", re.ASCII)
# Not Google's account key, which is a document of many lines.
_ONE_LINE = re.compile(r".*_(KEY_ID|ACCESS_KEY|TOKEN|REGION)|AZURE_.*_(KEY|NAME|ID|SECRET)")


def check_variables(bucket: str, variables: Mapping[str, str]) -> None:
    """No value is shown, since it may be a secret."""
    for name, value in sorted(variables.items()):
        if not name.startswith(PREFIXES[bucket.partition(":")[0]]):
            continue
        is_endpoint = _ENDPOINT.fullmatch(name)
        if (is_endpoint or _ONE_LINE.fullmatch(name)) and (value != value.strip() or not value.isprintable()):
            raise SettingError(name, "has a line break, a control character or a space at its end; remove that")
        if is_endpoint and not _ADDRESS.fullmatch(value):
            raise SettingError(name, "should be an address with its scheme, such as https://store.example:9000")
