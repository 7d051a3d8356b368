"""A release's examples and manifests mean today what they meant then."""

import json

import yaml

from released.comparing import assert_kept
from released.manifests import shown_jobs
from released.releases import TODAY
from support.jobs import finish, run_command, start


def test_each_job_has_the_same_plan(release, tmp_path):
    def plans(tree):
        found = {}
        for place, text in shown_jobs(release).items():
            (tmp_path / "job.yaml").write_text(text)
            found[place] = json.loads(tree.steadystep("plan", tmp_path / "job.yaml", "--replicas=3", "-o", "json"))
        return found

    assert_kept(plans(release), plans(TODAY))


def has_changed(release, *paths):
    """Other tests run today's examples, so a release's need to be run only where they differ from those."""
    todays = {path: TODAY.root / path.relative_to(release.root) for path in paths if path.is_file()}
    return any(not now.is_file() or now.read_bytes() != before.read_bytes() for before, now in todays.items())


def test_each_example_that_has_changed_since_still_trains(release, tmp_path):
    for number, manifest in enumerate(sorted(release.root.glob("examples/**/*.yaml"))):
        (job,) = (one for one in yaml.safe_load_all(manifest.read_text()) if one["kind"] == "TrainingJob")
        containers = job["spec"].get("template", {"spec": {"containers": []}})["spec"]["containers"]
        scripts = [manifest.parent / word for container in containers for word in container["command"]]
        if has_changed(release, manifest, *scripts):
            output = tmp_path / str(number)
            log = finish(start(run_command(manifest, output), cwd=manifest.parent), output).log
            assert log[-1]["loss"] < log[0]["loss"], manifest


def test_the_simulator_reads_its_workload(release):
    folder = release.root / "examples/simulation"
    command = ("simulate", folder / "workload.csv", "--profiles", folder / "profiles", "--nodes=2", "-o", "json")
    before, now = (json.loads(tree.steadystep(*command)) for tree in (release, TODAY))
    assert before.keys() <= now.keys()
    assert [job["name"] for job in now["jobs"]] == [job["name"] for job in before["jobs"]]
