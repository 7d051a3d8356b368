import secrets
from pathlib import Path

import pytest

from e2e.harness.access import Access
from e2e.harness.locations import REPOSITORY
from e2e.harness.release import OPERATOR_NAMESPACE, RELEASE
from e2e.tests.claim import Claim
from e2e.tests.jobs import IN_POD, Namespace
from e2e.tests.prometheus import scraping_prometheus
from e2e.tests.script import Script


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", type=Path, help="a cluster on which the harness has installed the chart")
    parser.addoption("--storage-class", help="one that gives ReadWriteMany volumes, if the default does not")


@pytest.fixture(scope="session")
def access(pytestconfig):
    if not (kubeconfig := pytestconfig.getoption("kubeconfig")):
        pytest.exit("these tests need a cluster: run `make e2e`", returncode=2)
    return Access(kubeconfig)


@pytest.fixture(scope="session")
def namespace(access):
    name = f"steadystep-e2e-{secrets.token_hex(3)}"
    access.kubectl("create", "namespace", name)
    yield Namespace(access, name)
    access.kubectl("delete", "namespace", name, "--timeout=3m")


@pytest.fixture(scope="session")
def trainer_image(access):
    operator = access.get(f"deployment/{RELEASE}", f"--namespace={OPERATOR_NAMESPACE}")
    flags = dict(argument.split("=", 1) for argument in operator["spec"]["template"]["spec"]["containers"][0]["args"])
    return flags["--trainer-image"]


@pytest.fixture(scope="session")
def claim(namespace, trainer_image, pytestconfig):
    return Claim.create(namespace, trainer_image, pytestconfig.getoption("storage_class"))


@pytest.fixture(scope="session")
def prometheus(access, tmp_path_factory):
    with scraping_prometheus(access, tmp_path_factory.mktemp("prometheus")) as server:
        yield server


@pytest.fixture(scope="session")
def script(namespace, claim, trainer_image):
    files = [*IN_POD.glob("*.py"), f"migration.py={REPOSITORY / 'examples/migration/train.py'}"]
    namespace.kubectl("create", "configmap", "script", *(f"--from-file={file}" for file in files))
    return Script(namespace, claim, trainer_image)


@pytest.fixture(scope="session")
def undisturbed(script):
    job = script.start("undisturbed", replicas=1, env={"HURRY": "/"})
    job.wait_until_succeeded()
    return job


@pytest.fixture
def jobs_removed_afterwards(namespace):
    yield
    namespace.kubectl("delete", "trainingjobs", "--all", "--cascade=foreground", "--timeout=3m")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The cluster will be gone by the time anyone reads of a failure."""
    report = yield
    if report.failed and (namespace := item.funcargs.get("namespace")):
        report.sections += [
            (
                "jobs",
                namespace.kubectl("get", "trainingjobs", '--output=jsonpath={range .items[*]}{.status}{"\\n"}{end}'),
            ),
            ("their pods", namespace.access.describe(namespace.name)),
            ("the operator", namespace.access.describe(OPERATOR_NAMESPACE)),
        ]
    return report
