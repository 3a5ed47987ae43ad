"""Slurm through the real service. tests/remote has what holds on every remote infra."""

import pytest

from tests.remote.harness import GATE
from tests.remote.harness_slurm import Harness

pytestmark = pytest.mark.testbed("slurm")


@pytest.fixture
def slurm(stoker, tmp_path):
    harness = Harness(stoker, tmp_path)
    stoker.configure(infra={harness.infra: harness.settings(), "local": {"cpus": 2}})
    yield harness
    harness.restore()


def test_a_stopped_slurmctld_causes_no_relaunch_and_delays_no_other_job(slurm):
    service = slurm.stoker
    service.configure(unreachable_grace=1)
    job_id = slurm.launch(run=f"echo began; {GATE}")
    service.wait_for_log(job_id, "began")
    slurm.cluster.testbed("freeze", "ctld")
    service.wait_for(job_id, lambda job: "Slurm cannot be reached" in (job.details or ""))
    other = service.launch(resources={"infra": "local"}, run="sleep 1.5")
    service.wait_for(other, "SUCCEEDED")
    slurm.cluster.testbed("thaw", "ctld")
    slurm.open_gate(job_id)
    job = service.wait_until_done(job_id)
    assert [attempt.status for attempt in job.attempts] == ["SUCCEEDED"]
    assert not slurm.leftovers()


def test_a_job_waits_in_the_partition_it_names_and_shows_slurms_reason(slurm):
    job_id = slurm.launch(
        resources={"infra": "slurm/hpc/high"},
        config={"slurm": {"sbatch_options": {"begin": "now+1hour"}}},
        run="true",
    )
    slurm.stoker.wait_for(job_id, lambda job: "pending in high (BeginTime)" in (job.details or ""))
    slurm.stoker.cli("cancel", job_id, "-y", check=True)
    assert slurm.stoker.wait_until_done(job_id).status == "CANCELLED"
    assert not slurm.leftovers()


def test_what_slurm_can_never_run_is_refused(slurm):
    service = slurm.stoker
    task = service.task_file(resources={"infra": "slurm/hpc/low", "cpus": 64}, run="true")
    assert "3 machines with 2 CPUs" in service.cli("launch", "-y", task).stderr
    job_id = slurm.launch(config={"slurm": {"sbatch_options": {"array": "1-9"}}}, run="true")
    job = service.wait_until_done(job_id)
    assert job.status == "FAILED_PRECHECKS"
    assert "cannot have `array`" in service.story(job_id)
