"""Today's chart takes a release's values, as in `helm upgrade --reuse-values`, and its CRD keeps every field."""

import json
import subprocess

import pytest
import yaml

from released.comparing import assert_kept
from released.releases import TODAY
from support.apiserver import program

CHART = "charts/steadystep"


def values_of(tree):
    return yaml.safe_load((tree.root / CHART / "values.yaml").read_text())


def switched(values):
    if isinstance(values, dict):
        return {name: switched(value) for name, value in values.items()}
    return not values if isinstance(values, bool) else values


def rendered(tree, values, home):
    command = [program("helm"), "template", "steadystep", tree.root / CHART, "--namespace=ops", "--values=-"]
    command.append("--set=operator.image=operator,trainer.image=trainer")
    done = subprocess.run(command, input=json.dumps(values), env={"HOME": str(home)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.load_all(done.stdout, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return {f"{one['kind']}/{one['metadata']['name']}": one for one in objects}


def fields(schema, path=""):
    """What each field of a JSON schema takes. Its wording, limits and rules are free to change."""
    facts = {key: schema.get(key) for key in ("type", "default")} | dict.fromkeys(schema.get("enum", ()), True)
    found = {path: facts}
    for name, inner in (schema.get("properties", {}) | {"*": schema.get("items")}).items():
        found |= fields(inner, f"{path}.{name}") if inner else {}
    return found


def test_the_values_and_their_defaults(release):
    def declared(tree):
        return fields(json.loads((tree.root / CHART / "values.schema.json").read_text()))

    assert_kept(declared(release), declared(TODAY))
    assert_kept(values_of(release), values_of(TODAY))


@pytest.mark.parametrize("edit", [dict, switched], ids=["as they ship", "with every switch turned"])
def test_its_values_give_the_same_objects(release, edit, tmp_path):
    before, now = (rendered(tree, edit(values_of(release)), tmp_path) for tree in (release, TODAY))
    assert before.keys() <= now.keys()

    old, new = (objects["Deployment/steadystep"]["spec"] for objects in (before, now))
    assert new["selector"] == old["selector"], "Kubernetes refuses an upgrade that changes it"
    (old_operator,), (new_operator,) = (spec["template"]["spec"]["containers"] for spec in (old, new))
    widened = {"--metrics-host=0.0.0.0": "--metrics-host="}  # to IPv6 as well
    assert {widened.get(flag, flag) for flag in old_operator["args"]} <= set(new_operator["args"])
    assert new_operator["resources"] == old_operator["resources"]


def test_the_fields_of_the_crd(release):
    def served(tree):
        (path,) = tree.root.glob("crds/trainingjobs.*")
        spec = yaml.safe_load(path.read_text())["spec"]
        versions = {
            one["name"]: [one["served"], one["subresources"], fields(one["schema"]["openAPIV3Schema"])]
            for one in spec["versions"]
        }
        for *_, known in versions.values():
            known[".spec.replicas"].pop("default")  # it is minReplicas, whose default is the same 1
        return {"names": spec["names"], "group": spec["group"], "versions": versions}

    assert_kept(served(release), served(TODAY))
