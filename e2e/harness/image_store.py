"""A containerd data folder with the images unpacked once. Every node starts from a linked copy of it."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from e2e.harness.images import export_image, image_id
from e2e.harness.locations import CACHE
from e2e.harness.programs import run, spawn, succeeds, wait_for

_STORE = CACHE / "containerd"
_DATABASES = ("io.containerd.metadata.v1.bolt/meta.db", "io.containerd.snapshotter.v1.overlayfs/metadata.db")
_CONFIG = 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'


def unpack_images(names: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        config, socket, archive = scratch / "config.toml", scratch / "socket", scratch / "image.tar"
        config.write_text(_CONFIG)
        ctr = ("ctr", f"--address={socket}", "--namespace=k8s.io")
        daemon = spawn(
            CACHE / "containerd.log",
            *("containerd", f"--config={config}", f"--root={_STORE}", f"--state={scratch}", f"--address={socket}"),
        )
        try:
            wait_for("containerd", lambda: socket.exists() and succeeds(*ctr, "version"), timeout=60)
            for name in names:
                label = f"built={image_id(name)}"
                if run(*ctr, "images", "list", "--quiet", f'name=="{name}",labels.{label.replace("=", "==")}'):
                    continue
                export_image(name, archive)
                run(*ctr, "images", "import", archive)
                run(*ctr, "images", "label", name, label)
                archive.unlink()
        finally:
            daemon.terminate()
            daemon.wait()


def copy_store(destination: Path) -> None:
    # Layers are never written to, so hard links will do for all but the databases.
    run("cp", "--archive", "--link", _STORE, destination)
    for database in _DATABASES:
        (destination / database).unlink()
        shutil.copyfile(_STORE / database, destination / database)
