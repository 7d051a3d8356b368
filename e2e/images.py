"""`python -m e2e.images`: what `make images` runs. It needs only pip, so CI runs it while the rest is installed."""

import sys

from e2e.harness.image_store import unpack_images
from e2e.harness.images import LOCAL_IMAGES, PAUSE_IMAGE, build_images
from e2e.harness.machine import local_machine
from e2e.harness.programs import HarnessError

BUILDERS = ("buildah", "busybox", "containerd", "ctr", "mmdebstrap")


def prepare_images() -> None:
    print("Building the images, which takes some minutes the first time", flush=True)
    build_images()
    unpack_images([PAUSE_IMAGE, LOCAL_IMAGES.operator, LOCAL_IMAGES.trainer])


if __name__ == "__main__":
    try:
        with local_machine(*BUILDERS):
            prepare_images()
    except HarnessError as error:
        sys.exit(f"error: {error}")
