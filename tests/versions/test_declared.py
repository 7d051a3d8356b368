"""A declared version cannot change without `make test-versions`, whose results the manual records."""

import copy
import importlib.metadata

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from support.tables import rows
from versions.core import CORE_TESTS
from versions.declared import FRAMEWORKS, PACKAGES, PROJECT, ROOT, declared_range, newest, oldest, pythons

pytestmark = pytest.mark.unit


def test_the_declared_ends_are_those_that_were_tested():
    table = rows("development.md", "Version of")
    at_oldest, at_newest = ({row[0].lower(): row[column] for row in table} for column in (1, 2))
    assert at_oldest.keys() == {"python", *PACKAGES}
    for environment, tested in ((oldest(), at_oldest), (newest(), at_newest)):
        pins = environment.pins | {"python": f"{environment.python}.*"}
        assert {name: pin for name, pin in pins.items() if tested[name] not in SpecifierSet(f"=={pin}")} == {}


def test_torch_is_supported_back_to_2_8():
    assert Version(oldest().pins["torch"]) <= Version("2.8")


def test_ci_runs_within_the_ranges():
    assert [name for name in PACKAGES if importlib.metadata.version(name) not in declared_range(name)] == []


def test_the_classifiers_begin_at_the_oldest_python():
    assert pythons()[0] == oldest().python


def test_each_integration_has_its_framework_tested():
    assert {path.stem for path in ROOT.glob("trainer/steadystep/integrations/[a-z]*.py")} < set(FRAMEWORKS)


@pytest.mark.parametrize(
    ("extra", "requirement", "words"),
    [("lightning", "lightning", "needs a bound with >="), ("accelerate", "accelerate>=1", "one range in all extras")],
)
def test_a_range_that_has_no_one_floor_is_refused(extra, requirement, words):
    project = copy.deepcopy(PROJECT)
    project["optional-dependencies"][extra] = [requirement]
    with pytest.raises(ValueError, match=words):
        oldest(project)


def test_the_core_tests_exist():
    for file, _, name in (test.partition("::") for test in CORE_TESTS):
        assert f"def {name}(" in (ROOT / file).read_text() if name else (ROOT / file).exists(), (file, name)
