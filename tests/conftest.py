import itertools

import pytest

pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session")
def python():
    from support.jobs import warm_python

    with warm_python() as command:
        yield command


@pytest.fixture
def new_lab(tmp_path, python):
    from support.training import Lab

    numbers = itertools.count()
    return lambda: Lab(tmp_path / str(next(numbers)), python)


@pytest.fixture
def lab(new_lab):
    return new_lab()
