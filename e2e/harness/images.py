"""Builds the project's images from its Dockerfile, with no Docker and no registry."""

import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from e2e.harness.image_inputs import base_packages, bootstrap_base, wheelhouse
from e2e.harness.locations import CACHE, REPOSITORY
from e2e.harness.programs import HarnessError, run

PAUSE_IMAGE = "localhost/pause:1"
_BASE_IMAGE = f"localhost/python-base:{zlib.crc32(repr(base_packages()).encode())}"
_STORE = CACHE / "buildah"


@dataclass(frozen=True)
class Images:
    operator: str
    trainer: str


LOCAL_IMAGES = Images("localhost/steadystep-operator:dev", "localhost/steadystep-trainer:dev")


def build_images() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if not image_id(PAUSE_IMAGE):
            _build_pause()
        if not image_id(_BASE_IMAGE):
            _build_base(scratch / "base.tar")
        pip_conf = scratch / "pip.conf"
        pip_conf.write_text("[global]\nno-index = true\nfind-links = /wheelhouse\n")
        wheels = wheelhouse(_base_python_version())
        for target, name in (("operator", LOCAL_IMAGES.operator), ("trainer", LOCAL_IMAGES.trainer)):
            previous = image_id(name)
            _buildah(
                *("bud", "--layers", "--isolation=chroot", "--pull-never", f"--target={target}", f"--tag={name}"),
                *(f"--build-arg=OPERATOR_BASE={_BASE_IMAGE}", f"--build-arg=TRAINER_BASE={_BASE_IMAGE}"),
                *(f"--volume={wheels}:/wheelhouse:ro", f"--volume={pip_conf}:/etc/pip.conf:ro", REPOSITORY),
            )
            # Or the cache would grow with each edit. The layers that the new image shares stay.
            if previous and previous != image_id(name):
                _buildah("rmi", previous)


def image_id(name: str) -> str | None:
    try:
        return _buildah("images", "--quiet", "--no-trunc", name).strip().removeprefix("sha256:")
    except HarnessError:
        return None


def export_image(name: str, archive: Path) -> None:
    _buildah("push", "--quiet", name, f"docker-archive:{archive}:{name}")


def _build_pause() -> None:
    with _container("scratch") as container:
        _buildah("copy", container, str(shutil.which("busybox")), "/busybox")
        _buildah("config", '--entrypoint=["/busybox", "sleep", "2147483647"]', container)
        _buildah("commit", container, PAUSE_IMAGE)


def _build_base(archive: Path) -> None:
    bootstrap_base(archive)
    with _container("scratch") as container:
        _buildah("add", container, archive, "/")
        _buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        _buildah("commit", container, _BASE_IMAGE)


def _base_python_version() -> str:
    with _container(_BASE_IMAGE) as container:
        return _buildah("run", "--isolation=chroot", container, "python3", "--version").split()[1]


@contextmanager
def _container(image: str) -> Iterator[str]:
    container = _buildah("from", "--pull-never", image).strip()
    try:
        yield container
    finally:
        _buildah("rm", container)


def _buildah(*arguments: str | Path) -> str:
    return run("buildah", "--root", _STORE / "root", "--runroot", _STORE / "run", *arguments)
