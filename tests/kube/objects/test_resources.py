import pytest

from steadystep_operator.kube.objects.resources import amounts, pod_needs

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("quantity", "value"), [(2, 2000), (0.5, 500), ("250m", 250), ("1Ki", 1024000), ("1e3", 10**6), ("1E", 10**21)]
)
def test_quantities(quantity, value):
    assert amounts({"cpu": quantity}) == {"cpu": value}


def test_a_pod_needs_its_containers_together_or_its_largest_init_container():
    def asking(cpu, memory, **fields):
        return {"resources": {"requests": {"cpu": cpu}, "limits": {"cpu": 99, "memory": memory}}, **fields}

    spec = {"initContainers": [asking(1, 1, restartPolicy="Always"), asking(8, 1)], "containers": [asking(2, 2)] * 2}
    assert pod_needs({**spec, "overhead": {"cpu": "100m"}}) == {"cpu": 9100, "memory": 5000, "pods": 1000}


@pytest.mark.parametrize(
    "wrong", ["", "many", "1 Gb", "1ki", "-1", "NaN", "Infinity", "1e999999", "1e999999Ki", [1], None]
)
def test_what_no_pod_can_ask_for_is_no_quantity(wrong):
    with pytest.raises(ValueError, match="is not a quantity, such as"):
        amounts({"cpu": wrong})
