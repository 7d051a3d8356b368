"""A real Prometheus that scrapes the chart's metrics Service, through the API server so that any cluster will do."""

import json
import socket
import time
import urllib.parse
from contextlib import contextmanager
from dataclasses import dataclass

from e2e.harness.programs import wait_for
from e2e.harness.release import OPERATOR_NAMESPACE, RELEASE
from e2e.tests.proxy import read_json, reading_proxy, serving

_METRICS_PATH = f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/services/{RELEASE}-metrics:metrics/proxy/metrics"


@dataclass(frozen=True)
class Prometheus:
    address: str

    def query(self, expression):
        return self._ask("query", query=expression)

    def graph(self, expression, since):
        """What a panel would draw, from a Unix time until now."""
        return self._ask("query_range", query=expression, start=since, end=time.time(), step=1)

    def _ask(self, endpoint, **parameters):
        url = f"http://{self.address}/api/v1/{endpoint}?{urllib.parse.urlencode(parameters)}"
        return read_json(url)["data"]["result"]

    def value(self, expression):
        """The present value of one series, or None."""
        (series,) = self.query(expression) or [None]
        return series and float(series["value"][1])

    def history(self, selector):
        """Every scraped value of one series, by time."""
        (series,) = self.query(f"{selector}[1h]")
        return {moment: float(value) for moment, value in series["values"]}


def labels(job):
    return f'{{namespace="{job.namespace.name}",trainingjob="{job.name}"}}'


@contextmanager
def scraping_prometheus(access, folder):
    with reading_proxy(access, _METRICS_PATH, folder) as target:
        scrape = {"job_name": "steadystep", "metrics_path": _METRICS_PATH, "static_configs": [{"targets": [target]}]}
        config = folder / "prometheus.yaml"
        config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}))
        server = Prometheus(f"127.0.0.1:{_free_port()}")
        with serving(
            folder / "prometheus.log",
            r"(Server is ready)",
            *("prometheus", f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}"),
            f"--web.listen-address={server.address}",
        ):
            wait_for("the first scrape", lambda: server.value("up"), timeout=60)
            yield server


def _free_port():
    """It stays bound, so that no connection takes it before Prometheus listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        holder.detach()
    return port
