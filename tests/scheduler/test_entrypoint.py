import json
import subprocess
import sys

from tests.support.gates import Gate


def python(stoker, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=stoker.env, cwd=stoker.folder, capture_output=True, text=True
    )


def scheduler(stoker, *arguments):
    return python(stoker, "-m", "stoker.scheduler", *arguments)


def reserve(stoker, count):
    return stoker.call(lambda client: client.reserve("held", count))


def test_it_creates_a_job_from_the_files_contents(stoker):
    dag = stoker.task_file(envs={"WHO": None}, run='echo "hello $WHO"')
    (stoker.folder / "typed.yaml").write_text("# as typed\n")
    (stoker.folder / "job.env").write_text("WHO=world\n")
    done = scheduler(
        stoker, dag, "--user-yaml-path", "typed.yaml", "--env-file", "job.env", "--priority", 7
    )
    dag.unlink()

    assert (done.returncode, done.stdout) == (0, "1\n")
    (task,) = stoker.wait_for(1, "SUCCEEDED").tasks
    assert (task.priority, task.user_yaml) == (7, "# as typed\n")
    assert stoker.cli("logs", 1).stdout == "hello world\n"
    assert len(stoker.controllers()) == 2


def test_it_fills_reservations_and_skips_a_job_that_a_controller_owns(stoker):
    gate = Gate(stoker.folder)
    first, second = reserve(stoker, 2)
    assert stoker.show(first).schedule_state == "INACTIVE"
    assert scheduler(stoker, stoker.task_file(run=gate.script), "--job-id", first).returncode == 0
    gate.wait_until_reached()

    done = scheduler(stoker, stoker.task_file(run="echo other"), "--job-id", first, second)
    assert done.returncode == 0
    assert f"Job {first} is no longer a reservation" in done.stderr
    gate.open()
    assert stoker.cli("wait", first, second).returncode == 0
    assert (stoker.logs(first), stoker.logs(second)) == ("", "other\n")
    assert len(gate.pids) == 1


def test_a_bad_call_says_why_and_stores_nothing(stoker):
    dag = stoker.task_file(run="true")
    (reserved,) = reserve(stoker, 1)
    for arguments, cause in [
        ([dag, "--job-id", reserved, 99], "No job has the id 99"),
        ([dag, "--pool", "workers"], "no pool 'workers'"),
        ([dag, "--priority", 5000], "1000"),
        (["missing.yaml"], "missing.yaml"),
    ]:
        done = scheduler(stoker, *arguments)
        assert done.returncode == 1
        assert cause in done.stderr
        assert "Traceback" not in done.stderr

    records = json.loads(stoker.cli("queue", "-o", "json").stdout)
    assert [task["schedule_state"] for task in records] == ["INACTIVE"]
