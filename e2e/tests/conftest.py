import secrets
from pathlib import Path

import pytest

from e2e.harness.access import Access
from e2e.harness.locations import REPOSITORY
from e2e.harness.power import is_own_cluster
from e2e.harness.release import OPERATOR_NAMESPACE, RELEASE
from e2e.tests.claim import Claim
from e2e.tests.jobs import EXAMPLE, IN_POD, POLLED_PATHS, Job, Namespace
from e2e.tests.prometheus import scraping_prometheus
from e2e.tests.proxy import reading_proxy
from e2e.tests.script import Script

FIXED_EXAMPLE = "gpt-fixed"


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", type=Path, help="a cluster on which the harness has installed the chart")
    parser.addoption("--storage-class", help="one that gives ReadWriteMany volumes, if the default does not")


@pytest.fixture(scope="session")
def access(pytestconfig):
    if not (kubeconfig := pytestconfig.getoption("kubeconfig")):
        pytest.exit("these tests need a cluster: run `make e2e`", returncode=2)
    return Access(kubeconfig)


@pytest.fixture(scope="session")
def namespace(access, tmp_path_factory):
    name = f"steadystep-e2e-{secrets.token_hex(3)}"
    with reading_proxy(access, POLLED_PATHS.format(name), tmp_path_factory.mktemp("namespace")) as proxy:
        access.kubectl("create", "namespace", name)
        yield Namespace(access, name, proxy)
    # On someone else's cluster, the operator and the CRD are removed next, and must outlast the jobs.
    access.kubectl("delete", "namespace", name, "--timeout=3m", f"--wait={not is_own_cluster(access)}")


@pytest.fixture(scope="session")
def trainer_image(access):
    operator = access.get(f"deployment/{RELEASE}", f"--namespace={OPERATOR_NAMESPACE}")
    flags = operator["spec"]["template"]["spec"]["containers"][0]["args"]
    return next(flag.partition("=")[2] for flag in flags if flag.startswith("--trainer-image="))


@pytest.fixture(scope="session")
def claim(namespace, trainer_image, pytestconfig):
    return Claim.create(namespace, trainer_image, pytestconfig.getoption("storage_class"))


@pytest.fixture(scope="session")
def prometheus(access, tmp_path_factory):
    with scraping_prometheus(access, tmp_path_factory.mktemp("prometheus")) as server:
        yield server


@pytest.fixture(scope="session")
def script(namespace, claim, trainer_image):
    examples = [f"{name}.py={REPOSITORY / 'examples' / name / 'train.py'}" for name in ("migration", "pretraining")]
    files = [*IN_POD.glob("*.py"), *examples]
    namespace.kubectl("create", "configmap", "script", *(f"--from-file={file}" for file in files))
    return Script(namespace, claim, trainer_image)


@pytest.fixture(scope="session")
def undisturbed(script):
    job = script.start("undisturbed", replicas=1, env={"HURRY": "/"})
    job.wait_until_succeeded()
    return job


@pytest.fixture(scope="session")
def fixed_example(namespace, claim):
    """The example job, on one replica throughout. It may still be training."""
    manifest = EXAMPLE.read_text().replace("name: gpt", f"name: {FIXED_EXAMPLE}").replace("replicas: 2", "replicas: 1")
    namespace.kubectl("apply", "--filename=-", stdin=manifest)
    return Job(namespace, FIXED_EXAMPLE)


@pytest.fixture(scope="session", autouse=True)
def fixed_example_started_first(request):
    """It computes for a minute, and the first tests mostly wait."""
    if any("fixed_example" in test.fixturenames for test in request.session.items):
        request.getfixturevalue("fixed_example")


@pytest.fixture
def jobs_removed_afterwards(namespace):
    yield
    others = f"--field-selector=metadata.name!={FIXED_EXAMPLE}"
    namespace.kubectl("delete", "trainingjobs", others, "--cascade=foreground", "--timeout=3m")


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
