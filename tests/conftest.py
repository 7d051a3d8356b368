import itertools
import os
import signal
import sys
import tempfile

import pytest

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--clusters", type=int, default=6, help="on how many random clusters to place random jobs")
    parser.addoption("--chaos-seed", type=int, default=0)
    parser.addoption("--chaos-jobs", type=int, default=2, help="how many jobs to run, with ten faults each")
    parser.addoption("--chaos-large-jobs", type=int, default=1, help="and how many whose state is sharded or preloaded")
    parser.addoption("--chaos-resizes", type=int, default=20, help="over how many resizes to look for leaks")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or each of TRL's trainers would report that it was built
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory()
        os.environ["WARM_PYTHON_FOLDER"] = folder.name
        os.mkfifo(f"{folder.name}/lifeline")
        lifeline = os.open(f"{folder.name}/lifeline", os.O_RDWR)
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(lambda: os.close(lifeline))


def pytest_collection_modifyitems(items):
    """The longest files first, or one of them would run alone at the end."""
    longest = ("chaos", "examples", "released", "install", "workloads", "integrations")
    items.sort(key=lambda item: longest.index(name) if (name := item.path.parent.name) in longest else len(longest))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _unit_test_running
    _unit_test_running = item.get_closest_marker("unit") is not None
    try:
        return (yield)
    finally:
        _unit_test_running = False


def _refuse_processes(event, _):
    if _unit_test_running and event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"):
        pytest.fail("a test that is marked `unit` must start no process")


_unit_test_running = False
sys.addaudithook(_refuse_processes)


@pytest.fixture(scope="session")
def python():
    from support.jobs import warm_python

    return warm_python()


@pytest.fixture(scope="session")
def python_with_frameworks():
    from support.jobs import warm_python

    modules = [f"steadystep.integrations.{name}" for name in ("accelerate", "transformers", "trl", "lightning")]
    diffusers = ("diffusers.pipelines.ddpm.pipeline_ddpm", "diffusers.training_utils")  # the package itself is lazy
    return warm_python(*modules, "deepspeed", *diffusers)


@pytest.fixture
def short_timeouts(monkeypatch):
    from steadystep.contract import env
    from support.jobs import SHORT_TIMEOUTS

    monkeypatch.setenv(env.TIMEOUTS, SHORT_TIMEOUTS.model_dump_json())
    return SHORT_TIMEOUTS


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from store.s3_server import started

    with started(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A real S3 server on loopback. The environment has its address and keys, and no others."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def new_lab(tmp_path, python):
    from support.training import Lab

    numbers = itertools.count()
    return lambda: Lab(tmp_path / str(next(numbers)), python)


@pytest.fixture
def lab(new_lab):
    return new_lab()


@pytest.fixture
def new_recipe_lab(tmp_path, python):
    from support.recipes import RecipeLab

    numbers = itertools.count()
    return lambda: RecipeLab(tmp_path / str(next(numbers)), python)


@pytest.fixture
def recipe_lab(new_recipe_lab):
    return new_recipe_lab()
