import resource

import psutil

from tests.support.gates import Gate


def test_a_controller_out_of_descriptors_fails_no_job(stoker):
    stoker.configure(controllers=1)
    gate = Gate(stoker.folder)
    job_id = stoker.launch(run=gate.script)
    stoker.wait_for(job_id, "RUNNING")
    controller = psutil.Process(stoker.controllers()[0].pid)
    limits = controller.rlimit(resource.RLIMIT_NOFILE)
    controller.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    gate.open()
    stoker.wait_for(job_id, lambda job: "Too many open files" in (job.details or ""))
    controller.rlimit(resource.RLIMIT_NOFILE, limits)

    job = stoker.wait_until_done(job_id)
    assert [attempt.status for attempt in job.attempts] == ["SUCCEEDED"]


def test_an_unreadable_signals_folder_stops_no_job(stoker):
    stoker.configure(infra={"local": {"cpus": 1}}, controllers=1)
    gate = Gate(stoker.folder)
    stoker.launch(run=gate.script, flags=["--num-jobs", 2])
    gate.wait_until_reached()
    before = stoker.controllers()
    stoker.home.signals.rmdir()
    stoker.home.signals.symlink_to(stoker.home.signals)  # root can read any real folder
    gate.open()

    gate.wait_until_reached(2)
    assert stoker.controllers() == before
    stoker.home.signals.unlink()
