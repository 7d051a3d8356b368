"""Folders of code, and what `steadystep submit` makes of them."""

import base64
import io
import json
import tarfile
import zipfile
from pathlib import Path

import yaml

from support.command_line import Outcome, steadystep
from support.documents import job_document, template


def write(folder: Path, files: dict[str, str | bytes]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def submit(folder: Path, *options: str, **spec: object) -> Outcome:
    """With a job file in the folder. Its command is `python train.py`, in the bundled image."""
    write(folder, {"job.yaml": json.dumps(job_document(**{"template": template(image=None), **spec}))})
    return steadystep("submit", folder / "job.yaml", "--workdir", folder, *options)


def manifests(outcome: Outcome) -> list[dict]:
    assert outcome.code == 0, outcome.err
    return list(yaml.load_all(outcome.out, yaml.CSafeLoader))


def volume_of(objects: list[dict]) -> dict[str, bytes]:
    """The files that a pod finds where the ConfigMaps are mounted."""
    texts = {name: text.encode() for one in objects for name, text in one.get("data", {}).items()}
    return texts | {name: base64.b64decode(part) for one in objects for name, part in one.get("binaryData", {}).items()}


def shipped(outcome: Outcome) -> dict[str, tarfile.TarInfo]:
    parts = [part for name, part in volume_of(manifests(outcome)).items() if name.startswith("part-")]
    with tarfile.open(fileobj=io.BytesIO(b"".join(parts))) as tar:
        return {entry.name: entry for entry in tar}


def wheel(name: str, files: dict[str, str], *requires: str) -> dict[str, bytes]:
    """Version 1.0, by its path in a folder."""
    info, buffer = f"{name}-1.0.dist-info", io.BytesIO()
    needs = "".join(f"Requires-Dist: {one}\n" for one in requires)
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return {f"wheels/{name}-1.0-py3-none-any.whl": buffer.getvalue()}
