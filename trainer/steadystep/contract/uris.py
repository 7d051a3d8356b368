"""The address of a folder in an object store."""

import posixpath
import re

SCHEMES = ("s3", "gs", "az")
_BUCKET = "[A-Za-z0-9][A-Za-z0-9._-]*"
# Neither "." nor "..", in a form that the API server's regular expressions have too.
_SEGMENT = r"([.]{0,2}[^./\x00-\x1f\x7f]|[.]{3})[^/\x00-\x1f\x7f]*"
FOLDER_URI = f"({'|'.join(SCHEMES)})://{_BUCKET}(/{_SEGMENT})*/?"
FORM = "s3://BUCKET/FOLDER, gs://BUCKET/FOLDER or az://CONTAINER/FOLDER"


def is_uri(text: str) -> bool:
    """Of any scheme, so that none is taken for the name of a local folder."""
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text) is not None


def beside(uri: str, path: str) -> str:
    """Where a relative path leads from the folder that holds this one. It stays within the bucket."""
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.rstrip("/").partition("/")
    return f"{scheme}://{bucket}{posixpath.normpath(f'/{key}/../{path}'.replace('//', '/'))}"
