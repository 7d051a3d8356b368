"""How to talk to one cluster. Nothing in the harness or the tests reads the user's own kubeconfig."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from e2e.harness.locations import CACHE
from e2e.harness.programs import HarnessError, run


@dataclass(frozen=True)
class Access:
    kubeconfig: Path
    prefix: tuple[str, ...] = ()  # runs a command where it can reach the cluster

    def command(self, *command: str | Path) -> list[str]:
        # kubectl would otherwise keep its cache in ~/.kube.
        settings = (f"KUBECONFIG={self.kubeconfig}", f"KUBECACHEDIR={CACHE / 'kubectl'}")
        return [*self.prefix, "env", *settings, *map(str, command)]

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        return run(*self.command("kubectl", *arguments), stdin=stdin)

    def helm(self, *arguments: str | Path) -> str:
        return run(*self.command("helm", *arguments))

    def get(self, *arguments: str) -> Any:
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def apply(self, manifest: Mapping[str, Any], *arguments: str) -> None:
        self.kubectl("apply", "--filename=-", *arguments, stdin=json.dumps(manifest))

    def describe(self, namespace: str) -> str:
        """What a person would look at after a failure."""
        scope = f"--namespace={namespace}"
        events = self.kubectl("events", scope).splitlines()[-30:]
        parts = [self.kubectl("get", "pods", "--output=wide", scope), *events]
        for pod in self.kubectl("get", "pods", "--output=name", scope).split():
            with contextlib.suppress(HarnessError):  # not started yet, or gone by now
                parts.append(self.kubectl("logs", pod, "--all-containers", "--prefix", "--tail=60", scope))
        return "\n".join(parts)
