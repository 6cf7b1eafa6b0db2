"""Runs the server on a free loopback port, in this process or as `rubato serve`."""

import json
import os
import re
import subprocess
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import openai
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from helpers.support import RUBATO_COMMAND, wait_until
from rubato_sdk.server import ServerSettings, create_app
from rubato_sdk.server.runner import DrainingServer, bind_socket


@dataclass
class RunningServer:
    """`context` and `runner` exist in this process, and `process` and `log_path` otherwise."""

    address: str
    api_key: str | None = None
    context: Any = None
    runner: Any = None
    process: Any = None
    log_path: Any = None

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def create_client(self):
        return openai.OpenAI(
            base_url=f"http://{self.address}/v1",
            api_key=self.api_key or "none",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def connect_socket(self, path, **options):
        options = {"additional_headers": self.headers, "max_queue": None} | options
        return connect(f"ws://{self.address}{path}", proxy=None, **options)

    def fetch_text(self, path, data=None, **headers):
        """Return the status and the body of a GET request, or of a POST of `data`."""
        url = f"http://{self.address}{path}"
        request = urllib.request.Request(url, data, self.headers | headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def fetch_json(self, path, data=None, **headers):
        status, text = self.fetch_text(path, data, **headers)
        return status, json.loads(text)

    def fetch_metrics(self):
        """Return each sample's value, by its name and label values joined with spaces."""
        return {
            " ".join([sample.name, *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.fetch_text("/metrics")[1])
            for sample in family.samples
        }

    def wait_until_busy(self):
        wait_until(lambda: self.fetch_metrics()["rubato_streams"])

    def wait_until_idle(self, timeout=20):
        def is_idle():
            metrics = self.fetch_metrics()
            if metrics["rubato_streams"] == metrics["rubato_slots"] == 0:
                return True
            time.sleep(0.05)
            return False

        wait_until(is_idle, timeout)


@contextmanager
def run_test_server(voice, pool=None, **settings):
    """Serve `voice` on a thread. Unless `settings` says otherwise, admission ignores the load."""
    app = create_app(voice, pool, ServerSettings(**{"admission": "capacity"} | settings))
    runner = DrainingServer(app)
    with bind_socket("127.0.0.1", 0) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=runner.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: runner.started)
            yield RunningServer(address, settings.get("api_key"), app.state.context, runner)
        finally:
            if not runner.should_exit:
                runner.request_stop()
            thread.join()


@contextmanager
def run_server_process(log_path, *arguments, command=(*RUBATO_COMMAND, "serve"), api_key=None):
    """Run `command` with `arguments`, and write its output to `log_path`."""

    def find_address():
        return re.search(r"serving on http://(127\.0\.0\.1:\d+)\n", log_path.read_text())

    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            [*command, *map(str, arguments), "--port=0"],
            env=os.environ | {"RUBATO_API_KEY": api_key or ""},
            stdout=log_file,
            stderr=log_file,
        ) as process,
    ):
        try:
            wait_until(lambda: find_address() or process.poll() is not None, 600)
            assert find_address(), log_path.read_text()
            yield RunningServer(find_address()[1], api_key, process=process, log_path=log_path)
        finally:
            process.terminate()


def create_speech(speech_api, text, **options):
    """Call an OpenAI client's `audio.speech`, by default for PCM."""
    options = {"model": "tts-1", "voice": "alloy", "response_format": "pcm"} | options
    return speech_api.create(input=text, **options)


def send_message(socket, message_type, **fields):
    socket.send(json.dumps({"type": message_type} | fields))


def receive_until(socket, message_type):
    """Return the audio bytes and the JSON messages, through the first of `message_type`."""
    audio = b""
    messages = []
    while not messages or messages[-1]["type"] != message_type:
        data = socket.recv(timeout=120)
        if isinstance(data, bytes):
            audio += data
        else:
            messages.append(json.loads(data))
    return audio, messages


def match_code(code):
    """Return a `check` for `pytest.raises`, of an OpenAI error's code."""
    return lambda error: error.code == code
