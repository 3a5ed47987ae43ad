"""The Kubernetes testbed, as its administrator sees it, and a relay that can misbehave."""

import asyncio
import json
import os
import ssl
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

IMAGE = "localhost/job:1"
NODE = "testbed"
# Many pods must fit on a small machine.
SMALL_PODS = {
    "spec": {"containers": [{"resources": {"requests": {"cpu": "50m", "memory": "16Mi"}}}]}
}


def state_folder():
    return Path(os.environ["STOKER_TEST_KUBERNETES_DIR"]) / "state"


def admin_config():
    return state_folder() / "kubeconfig"


def infra_settings(**settings):
    return {"kubeconfig": str(admin_config()), "image": IMAGE, **settings}


def kubectl(*words, stdin=None):
    folder = state_folder()
    command = [folder.parent / "bin/kubectl", "--kubeconfig", admin_config()]
    command += ["--cache-dir", folder / "cache", *words]
    text = None if stdin is None else json.dumps(stdin)
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def kube(*words, stdin=None):
    return await asyncio.to_thread(kubectl, *words, stdin=stdin)


def objects(kinds, selector):
    return json.loads(kubectl("get", kinds, "-l", selector, "-o", "json"))["items"]


def evict(pod, namespace="default"):
    """Through the eviction API, as `kubectl drain` does."""
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction"
    kubectl("create", "--raw", path, "-f", "-", stdin=body)


def _init():
    return psutil.Process(int((state_folder() / "init").read_text().split()[0]))


def cluster_process(name):
    """One of the testbed's own programs."""
    return next(child for child in _init().children() if child.name() == name)


def kill_container(key):
    """SIGKILL, from the node, for the first process of that job's pod."""
    for process in _init().children(recursive=True):
        with suppress(psutil.Error):
            if {"stoker-keeper", key} <= set(process.cmdline()):
                process.kill()


def write_kubeconfig(path, *, user=None, server=None, namespace="default"):
    """The administrator's, with another user or address."""
    config = yaml.safe_load(admin_config().read_text())
    config["contexts"][0]["context"]["namespace"] = namespace
    if user is not None:
        config["users"][0]["user"] = user
    if server:
        config["clusters"][0]["cluster"]["server"] = server
    path.write_text(yaml.safe_dump(config))
    return str(path)


class Relay:
    """Stands before the real API server on a loopback port, with a thread of its own.

    It passes everything on, as the administrator, unless it is cut or `answer` returns a reply.
    """

    def __init__(self, folder):
        self.requests = []  # (method, target)
        self.answer = lambda method, target: None
        self._is_cut = False
        self._writers = set()
        state = state_folder()
        self._port = int((state / "port").read_text())
        self._tls = ssl.create_default_context(cafile=state / "ca.crt")
        self._tls.load_cert_chain(state / "tls.crt", state / "tls.key")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._serve, "127.0.0.1", 0))
        address = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.kubeconfig = write_kubeconfig(folder / "relay.kubeconfig", user={}, server=address)

    def cut(self):
        self._is_cut = True
        self.drop_connections()

    def mend(self):
        self._is_cut = False

    def drop_connections(self):
        async def drop():
            for writer in self._writers:
                writer.transport.abort()

        self._run(drop())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        async def finish():
            self._server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*others, return_exceptions=True)

        self.cut()
        self._run(finish())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    async def _serve(self, reader, writer):
        writers = {writer}
        self._writers |= writers
        with suppress(OSError, EOFError):
            if not self._is_cut:
                head = await reader.readuntil(b"\r\n\r\n")
                request = tuple(head.decode().split()[:2])
                self.requests.append(request)
                if reply := self.answer(*request):
                    writer.write(reply)
                    writer.write_eof()
                    await reader.read()
                else:
                    await self._pass_on(head, reader, writer, writers)
        self._writers -= writers
        for each in writers:
            each.close()

    async def _pass_on(self, head, reader, writer, writers):
        async def copy(source, target):
            with suppress(OSError):
                while data := await source.read(2**16):
                    target.write(data)
                    await target.drain()
            target.close()

        answers, upstream = await asyncio.open_connection("127.0.0.1", self._port, ssl=self._tls)
        writers.add(upstream)
        self._writers.add(upstream)
        if b"upgrade: websocket" not in head.lower():  # one request each, so that all are seen
            head = head[:-2] + b"Connection: close\r\n\r\n"
        upstream.write(head)
        await asyncio.gather(copy(reader, upstream), copy(answers, writer))


def _reply(status, document):
    body = json.dumps(document) + "\n"
    head = f"HTTP/1.1 {status}\r\nRetry-After: 1\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


# Replies for `Relay.answer`, in the API server's form.
THROTTLED = _reply("429 Too Many Requests", {"reason": "TooManyRequests", "message": "Try later."})
EXPIRED = _reply(
    "200 OK",
    {"type": "ERROR", "object": {"code": 410, "reason": "Expired", "message": "too old"}},
)
