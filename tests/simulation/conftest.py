from pathlib import Path

import pytest

from steadystep_operator.simulation.replay import replay
from steadystep_operator.simulation.scenario import Scenario
from steadystep_operator.simulation.workload import read_workload


@pytest.fixture
def example():
    return Path(__file__).parents[2] / "examples/simulation"


@pytest.fixture
def run_even(tmp_path):
    """Replays jobs of (time, GPUs) that need `steps` of 4 samples. A sample takes a second, and links take none."""

    def run(jobs, steps=100, **scenario):
        (folder := tmp_path / "even").mkdir(exist_ok=True)
        times = [f"{gpus},{micro},{micro},0" for gpus in (1, 4) for micro in (1, 4)]
        (folder / "placements.csv").write_text("\n".join(["placement,local_bsz,step_time,sync_time", *times]))
        (folder / "validation-4.csv").write_text(f"progress,grad_sqr,grad_var\n{steps},1,1")
        rows = [f"j{number},{time},even,{gpus},4" for number, (time, gpus) in enumerate(jobs)]
        (path := tmp_path / "jobs.csv").write_text("\n".join(["name,time,application,num_replicas,batch_size", *rows]))
        return replay(read_workload(path, tmp_path), Scenario(nodes=1, **scenario)).jobs

    return run
