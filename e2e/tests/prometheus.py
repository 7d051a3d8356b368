"""A real Prometheus that scrapes the chart's metrics Service, through the API server so that any cluster will do."""

import json
import re
import socket
import time
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from e2e.harness.programs import spawn, wait_for
from e2e.harness.release import OPERATOR_NAMESPACE, RELEASE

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
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
            return json.load(response)["data"]["result"]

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
    with ExitStack() as cleanup:

        def start(name, announcement, *command):
            log = folder / f"{name}.log"
            process = spawn(log, *command)
            cleanup.callback(process.wait)
            cleanup.callback(process.terminate)
            return wait_for(name, lambda: re.search(announcement, log.read_text()), timeout=60)[1]

        proxy = access.command("kubectl", "proxy", "--port=0", f"--accept-paths=^{_METRICS_PATH}$")
        target = start("proxy", r"serve on (\S+)\n", *proxy)
        scrape = {"job_name": "steadystep", "metrics_path": _METRICS_PATH, "static_configs": [{"targets": [target]}]}
        config = folder / "prometheus.yaml"
        config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}))
        port = _free_port()
        start(
            "prometheus",
            r"(Server is ready)",
            *("prometheus", f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}"),
            f"--web.listen-address=127.0.0.1:{port}",
        )
        server = Prometheus(f"127.0.0.1:{port}")
        wait_for("the first scrape", lambda: server.value("up"), timeout=60)
        yield server


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
