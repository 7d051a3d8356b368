"""Tells which files hold credentials, by their names or by a private key in them."""

import re
from fnmatch import fnmatchcase

_NAMES = (
    *(".env", ".env.*", ".env-*", ".env_*", ".env~", "*.env", ".envrc"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
    *("*.key", "*.pem", "*.ppk", "*.p8", "*.p12", "*.pfx", "*.jks", "*.keystore"),
    *(".netrc", "_netrc", ".pypirc", ".npmrc", ".git-credentials", ".s3cfg", ".pgpass", "credentials.json"),
    *("kubeconfig", "*.kubeconfig", ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker"),
)
# With some of the key itself, so that code which only looks for such a header is shipped.
_PRIVATE_KEY = re.compile(
    rb"BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?s:.{0,300}?)[A-Za-z0-9+/]{40}"
    rb"|PuTTY-User-Key-File-\d: "
    rb"|AGE-SECRET-KEY-1[A-Z0-9]{40}"
    rb"""|client-key-data["']?: *["']?[A-Za-z0-9+/]{40}"""
)


def is_named_as_credentials(name: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in _NAMES)


def holds_private_key(content: bytes) -> bool:
    return _PRIVATE_KEY.search(content.replace(b"\0", b"")) is not None  # without its NULs, UTF-16 is read too
