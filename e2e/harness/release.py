"""Installs and removes the chart."""

from e2e.harness.access import Access
from e2e.harness.images import Images
from e2e.harness.locations import REPOSITORY
from e2e.harness.programs import HarnessError

RELEASE = "steadystep"
OPERATOR_NAMESPACE = "steadystep-e2e"
_CRD = "customresourcedefinition/trainingjobs.steadystep.dev"


def refuse_if_installed(access: Access) -> None:
    """Cleaning up would delete what someone else has put there."""
    if found := access.kubectl("get", _CRD, f"namespace/{OPERATOR_NAMESPACE}", "--ignore-not-found", "--output=name"):
        raise HarnessError(f"the tests need a cluster without Steadystep, and this one has {', '.join(found.split())}")


def install_chart(access: Access, images: Images) -> None:
    metadata = {"name": OPERATOR_NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    access.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    try:
        access.helm(
            *("install", RELEASE, REPOSITORY / "charts/steadystep", f"--namespace={OPERATOR_NAMESPACE}"),
            *(f"--set=operator.image={images.operator},trainer.image={images.trainer}", "--wait", "--timeout=3m"),
            "--set=allowCpuFallback=true",
        )
    except HarnessError as error:
        raise HarnessError(f"{error}\n{access.describe(OPERATOR_NAMESPACE)}") from None


def remove_chart(access: Access) -> None:
    access.helm("uninstall", RELEASE, f"--namespace={OPERATOR_NAMESPACE}", "--ignore-not-found")
    access.kubectl("delete", _CRD, f"namespace/{OPERATOR_NAMESPACE}", "--ignore-not-found")
