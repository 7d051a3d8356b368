import pytest

from steadystep_operator.api import crd
from support.apiserver import ROOT

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("copy", crd.COPIES, ids=str)
def test_the_committed_crd_is_the_generated_one(copy):
    assert (ROOT / copy).read_text() == crd.render(), "run `python -m steadystep_operator.api.crd`"


def test_every_field_has_a_description():
    def undescribed(schema, path):
        for name, field in schema.get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field.get("items", field), f"{path}.{name}")

    root = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    assert [*undescribed(root["spec"], "spec"), *undescribed(root["status"], "status")] == []
