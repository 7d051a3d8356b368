"""Runs a pod's trainer container as a process on loopback, with a release's programs in place of its image."""

import contextlib
import os
import re
import secrets
import subprocess

from support.operator_rig import name_of


class PodProcess:
    def __init__(self, scene, pod, release, folder):
        """`folder` gets the log and the termination message, and stands for the volumes."""
        self._scene, self._pod = scene, pod
        (container,) = pod["spec"]["containers"]
        self.log, self._message = folder / f"{name_of(pod)}.log", folder / f"{name_of(pod)}.message"
        address = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
        places = {mount["mountPath"]: folder / mount["name"] for mount in container["volumeMounts"]}
        for volume in places.values():
            volume.mkdir(exist_ok=True)
        places[container["terminationMessagePath"]] = self._message

        self.variables = {}
        for variable in container["env"]:
            if "valueFrom" in variable:
                assert variable["valueFrom"]["fieldRef"]["fieldPath"] == "status.podIP"
            value = address if "valueFrom" in variable else _unescaped(variable.get("value", ""))
            for inside, here in places.items():
                value = re.sub(rf"^{re.escape(inside)}(?=/|$)", str(here), value)
            self.variables[variable["name"]] = value
        image = {"PATH": f"{release.programs}{os.pathsep}{os.defpath}", "CUDA_VISIBLE_DEVICES": "", **release.env}

        scene.node_of(pod)
        with self.log.open("wb") as log:
            command = [_unescaped(word) for word in (*container["command"], *container.get("args", ()))]
            self._process = subprocess.Popen(command, env=image | self.variables, cwd=folder, stdout=log, stderr=log)
        running = {container["name"]: {"running": {}}}
        scene.set_containers(pod, running, phase="Running", podIP=address, podIPs=[{"ip": address}])

    def await_exit(self, expected=0):
        """Tells the API server how it ended, as its kubelet would."""
        code = self._process.wait(120)
        assert code == expected, self.log.read_text()
        self._scene.end(self._pod, code, message=self._message.read_text())

    def close(self):
        self._process.terminate()  # the agent takes its worker with it
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()
        self._process.wait()


def _unescaped(text):
    return text.replace("$$", "$")
