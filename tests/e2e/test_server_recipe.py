"""The manual's ASGI application, in a real server on loopback."""

import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import uvicorn
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.commands import ROOT
from tests.inspecting import encoded

PAGE = (ROOT / "docs/monitoring.md").read_text("utf-8")


@contextmanager
def serving(app):
    """Yields a function that makes a request."""

    def ask(method, path, body=None, headers=None):
        with closing(HTTPConnection(*listener.getsockname(), timeout=60)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            assert response.status == 200
            return response.read().decode()

    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield ask
        finally:
            server.should_exit = True
            thread.join()


def test_requests_in_flight_fill_each_window_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope, logged = {}, []
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(code, scope)
    monkeypatch.setattr("logging.warning", lambda _, layers, ids: logged.append(ids))
    usual = np.random.default_rng(0).integers(256, size=(16, 16, 16, 3), dtype=np.uint8)
    with serving(scope["app"]) as ask, ThreadPoolExecutor(8) as clients:

        def send(images, names):
            def post(pixels, name):
                return ask("POST", "/predict", encoded(pixels), {"x-request-id": name})

            list(clients.map(post, images, names))
            families = text_string_to_metric_families(ask("GET", "/metrics"))
            return {sample.name: sample.value for family in families for sample in family.samples}

        steady = send(usual, "a" * 16)
        send([*usual[1:], 0 * usual[0]], [*"a" * 15, "black"])
        drifted = send([0 * usual[0]] * 160, "b" * 160)
    counters = [f"deepinv_{name}_total" for name in ("images", "drift_windows", "drift_alarms")]
    assert [steady[name] for name in counters] == [16, 1, 0]
    assert [drifted[name] for name in counters] == [192, 12, 11]
    assert logged[0][0] == "black"
    (group,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])["groups"]
    alerted_on = {x for rule in group["rules"] for x in re.findall(r"deepinv_\w+", rule["expr"])}
    assert alerted_on == set(counters)
