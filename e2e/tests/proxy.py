"""Reads from the API server through one `kubectl proxy`. A kubectl for each poll would take a good part of a core."""

import json
import re
import urllib.request
from contextlib import contextmanager

from e2e.harness.programs import spawn, wait_for


@contextmanager
def serving(log, announcement, *command):
    """Yields what the announcement's group matches, once the program has logged it."""

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(announcement, log.read_text())

    with spawn(log, *command) as process:
        try:
            yield wait_for(log.stem, announced, timeout=60)[1]
        finally:
            process.terminate()


def reading_proxy(access, paths, folder):
    """Yields its address, on loopback. It lets only the paths that match be read, and nothing be written."""
    rules = (f"--accept-paths=^{paths}$", "--reject-methods=^(POST|PUT|PATCH|DELETE)$")
    return serving(folder / "proxy.log", r"serve on (\S+)\n", *access.command("kubectl", "proxy", "--port=0", *rules))


def read_json(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return json.load(response)
