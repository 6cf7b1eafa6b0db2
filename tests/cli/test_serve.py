"""`rubato serve` as a process, with the shipped voice and with a LoRA model."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from helpers.server import create_speech, receive_until, run_server_process, send_message
from helpers.soak import CLIENTS, run_soak
from helpers.support import ROOT, assert_close, wait_until
from helpers.upstream_servers import save_random_adapter, save_upstream_model
from typer.testing import CliRunner

from rubato_sdk import InputError
from rubato_sdk.cli import app
from rubato_sdk.server.runner import bind_socket
from rubato_sdk.tts import Voice

CAPACITY = 4
# On a busy machine, admission by load would leave the soak too few concurrent streams.
SOAK_OPTIONS = (f"--capacity={CAPACITY}", "--admission=capacity")
SENTENCE = "Some sounds hurry past, and others take their time."
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host=192.0.2.1"], "requires an API key"),
        (["--admission=none"], "load or capacity"),
        (["--capacity=0"], "capacity must be"),
        (["--upstream=http://upstream.invalid"], "requires VOICE"),
        (["--upstream-model=name"], "requires --upstream"),
    ],
)
def test_invalid_options_fail_before_binding(monkeypatch, arguments, message):
    monkeypatch.setattr("rubato_sdk.server.runner.bind_socket", None)
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(
            app, ["serve", *arguments], env={"RUBATO_API_KEY": ""}, catch_exceptions=False
        )


def test_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(OSError, match=f"port {port}: Address already in use"):
            bind_socket("127.0.0.1", port)


def stream_sentence(server):
    """Return the 24 kHz samples that the OpenAI client streams for `SENTENCE`."""
    speech_api = server.create_client().audio.speech.with_streaming_response
    with create_speech(speech_api, SENTENCE) as response:
        assert response.headers["transfer-encoding"] == "chunked"
        samples = np.frombuffer(b"".join(response.iter_bytes()), "<i2") / 32768
    assert samples.std() > 0.005
    return samples


def assert_every_slot_is_free(server):
    with ExitStack() as stack:
        for _ in range(CAPACITY):
            decode_socket = stack.enter_context(server.connect_socket("/v1/decode"))
            assert "sample_rate" in decode_socket.recv()
    server.wait_until_idle()


def assert_log_is_clean(server):
    log = server.log_path.read_text()
    assert "route=/v1/audio/speech status=200" in log
    for forbidden in ("Traceback", "ERROR", "leaked", server.api_key, "Please", "quick brown"):
        assert forbidden not in log


@pytest.mark.slow
@needs_espeak
def test_demo_serves_the_shipped_voice_through_a_short_soak_and_drains(tmp_path):
    with run_server_process(
        tmp_path / "log",
        *SOAK_OPTIONS,
        "--voice",
        ROOT / "rubato_sdk" / "models" / "voice",
        command=[sys.executable, ROOT / "demos" / "server"],
        api_key="private-key",
    ) as server:
        assert 2 < len(stream_sentence(server)) / 24_000 < 6
        outcomes, _ = run_soak(server, seconds=10, max_cores=1)
        assert outcomes["rejected"] and len(outcomes) > 2
        assert_every_slot_is_free(server)
        with server.connect_socket("/v1/speak") as speak_socket:
            send_message(speak_socket, "text", text="Please wait. We are")
            receive_until(speak_socket, "words")
            server.process.terminate()
            wait_until(lambda: server.fetch_text("/health")[0] == 503)
            send_message(speak_socket, "finish")
            assert receive_until(speak_socket, "done")[1][-1]["text"] == "Please wait. We are"
        assert server.process.wait(60) == 0
    assert_log_is_clean(server)


@pytest.mark.acceptance
@needs_espeak
def test_ten_minute_soak_leaks_no_slot_and_keeps_memory_flat(tmp_path):
    with run_server_process(tmp_path / "log", *SOAK_OPTIONS, api_key="private-key") as server:
        outcomes, samples = run_soak(server, seconds=600, max_cores=1 / 3)
        assert_every_slot_is_free(server)
    # The first minutes fill the allocator's and the kernels' caches.
    _, early, _, late = map(np.array, np.array_split(samples, 4))
    growth = np.median(late, axis=0) - np.median(early, axis=0)
    print(dict(outcomes), *samples[:: len(samples) // 20], f"growth: {growth}", sep="\n")
    assert outcomes.keys() == {"rejected", *(client.__name__ for client in CLIENTS)}
    _, rss_growth_megabytes, file_growth, thread_growth = growth
    assert rss_growth_megabytes < 10
    assert file_growth <= 1
    assert thread_growth <= 2
    assert_log_is_clean(server)


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """A directory outside the checkout, into which the built wheel is installed."""
    directory = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", directory, ROOT], check=True)
    (wheel,) = directory.glob("*.whl")
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", directory / "site", wheel], check=True
    )
    return directory


@pytest.fixture
def wheel_command(wheel_directory, monkeypatch):
    monkeypatch.chdir(wheel_directory)
    monkeypatch.setenv("PYTHONPATH", str(wheel_directory / "site"))
    code = "import rubato_sdk; print(rubato_sdk.__file__)"
    path = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert path.startswith(str(wheel_directory))
    return [wheel_directory / "site" / "bin" / "rubato", "serve"]


@pytest.mark.acceptance
@needs_espeak
def test_wheel_serves_the_shipped_voice(wheel_command, tmp_path):
    with run_server_process(tmp_path / "log", command=wheel_command) as server:
        assert 2 < len(stream_sentence(server)) / 24_000 < 6
        assert "<html" in server.fetch_text("/")[1]


@pytest.mark.acceptance
def test_wheel_serves_a_lora_model(wheel_command, tiny_mimi, tmp_path):
    """The model is seeded, unless `RUBATO_LORA_MODEL` has the absolute path of a trained one."""
    directory = os.environ.get("RUBATO_LORA_MODEL")
    if directory is None:
        directory = tmp_path / "adapter"
        save_upstream_model(tmp_path / "base", f"mimi-warp:{tiny_mimi}")
        save_random_adapter(tmp_path / "base", directory)
    with run_server_process(
        tmp_path / "log", directory, "--dtype=float32", command=wheel_command
    ) as server:
        samples = stream_sentence(server)
    assert_close(
        samples, Voice.from_pretrained(directory).speak(SENTENCE, sample_rate=24_000), 1e-3
    )
