from stoker.host import service_process
from stoker.scheduler import service
from tests.support.waiting import wait_until


def test_a_burst_of_calls_starts_one_daemon(stoker, monkeypatch):
    spawn, started = service_process.spawn, []

    def counted(home, module):
        started.append(spawn(home, module))
        return started[-1]

    stoker.call(lambda client: client.status())  # makes the store
    monkeypatch.setattr(service_process, "spawn", counted)
    for _ in range(10):
        service.start(stoker.home)
    assert started == [wait_until(stoker.daemon).pid]

    wait_until(lambda: len(stoker.controllers()) == 2)  # one not yet listed would escape the kill
    stoker.kill_service()
    wait_until(lambda: not service.is_running(stoker.home))  # its lock goes with its last thread
    service.start(stoker.home)
    assert started[1:] == [wait_until(stoker.daemon).pid]
