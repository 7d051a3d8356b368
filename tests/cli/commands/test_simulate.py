import json
import shutil
import statistics
import sys
from pathlib import Path

import pytest

from support.command_line import steadystep

pytestmark = pytest.mark.unit


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[3] / "examples/simulation", tmp_path / "example")


def simulate(folder, *options):
    return steadystep("simulate", folder / "workload.csv", "--profiles", folder / "profiles", "--nodes", 2, *options)


def test_json_has_the_summary_and_each_job(folder):
    result = json.loads(simulate(folder, "-o", "json").out)
    seconds = [job["completionSeconds"] for job in result["jobs"]]

    assert len(seconds) == 6
    assert result["meanCompletionSeconds"] == pytest.approx(statistics.mean(seconds))
    assert sorted(seconds)[-2] < result["p99CompletionSeconds"] < max(seconds)
    assert f"mean {result['meanCompletionSeconds']:,.0f} s" in simulate(folder).out


def test_it_draws_a_picture(folder):
    assert simulate(folder, "--plot", folder / "gpus.svg").code == 0
    assert "GPUs held" in (folder / "gpus.svg").read_text()


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    assert "steadystep[plot]" in simulate(folder, "--plot", folder / "gpus.png").err
    assert simulate(folder).code == 0


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\n" + text.replace(",", " , ").replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        lambda text: ("Jobs;;\n" + text.replace(",", ";").replace(".", ",") + ";;;\n").encode(),
        lambda text: text.replace(",", "\t").replace("step_time", "Step Time").encode("utf-16"),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(folder, saved):
    clean = simulate(folder, "-o", "json")
    for path in folder.rglob("*.csv"):
        path.write_bytes(saved(path.read_text()))

    assert simulate(folder, "-o", "json") == clean


def test_limits_bound_an_application(folder):
    (folder / "profiles/vision/limits.csv").write_text("max_local_bsz,max_replicas,batch_size\n,2,\n")
    jobs = json.loads(simulate(folder, "-o", "json").out)["jobs"]

    assert max(gpus for job in jobs if job["application"] == "vision" for _, gpus in job["gpus"]) == 2


@pytest.mark.parametrize(
    ("file", "old", "new", "where"),
    [
        ("workload.csv", ",45,", ",soon,", "row 3, column time"),
        ("workload.csv", ",45,", ",nan,", "row 3, column time"),
        ("workload.csv", "dogs", "cats", "row 4, column name"),
        ("workload.csv", "0,language,4", "0,speech,4", "row 2, column application"),
        ("workload.csv", "0,language,4", "0,language,9", "row 2, column num_replicas"),
        ("workload.csv", ",1024", ',"1,024"', "row 7, column batch_size"),
        ("workload.csv", ",1024", ",1,024", "row 7, column 6"),
        ("workload.csv", "batch_size", "batch", "row 1, column batch_size"),
        ("profiles/vision/placements.csv", "\n1,16,", "\n1x,16,", "row 2, column placement"),
        ("profiles/vision/placements.csv", "0.052,0.000", "0.052,1", "row 2, column sync_time"),
        ("profiles/vision/validation-64.csv", "1800", "800", "row 3, column progress"),
    ],
)
def test_a_mistake_is_placed(folder, file, old, new, where):
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    outcome = simulate(folder, "--policy", "tiresias")

    assert outcome.code == 2
    assert f"{file}, {where}:" in outcome.err


@pytest.mark.parametrize(
    "option", [("--interval", "0.001"), ("--resize-cost", "nan"), ("--nodes", "0"), ("--plot", "gpus.doc")]
)
def test_a_bad_option_is_named(folder, option):
    outcome = simulate(folder, *option)

    assert outcome.code == 2
    assert option[0] in outcome.err
