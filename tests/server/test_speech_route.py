"""`/v1/audio/speech`, through the real OpenAI client."""

import base64
import io
import json
import socket
from typing import get_args, get_type_hints

import av
import numpy as np
import openai
import pytest
from helpers.server import create_speech, match_code
from helpers.support import assert_close
from openai.types.audio import SpeechCreateParams

from rubato_sdk.errors import UpstreamError
from rubato_sdk.server import limits

TEXT = "Hello there."
LONG_TEXT = "This sentence repeats many times. " * 120
OPENAI_FORMATS = get_args(get_type_hints(SpeechCreateParams)["response_format"])


@pytest.fixture
def speech_api(fake_server):
    with fake_server.create_client() as client:
        yield client.audio.speech


def send_raw_request(server, version, text):
    host, port = server.address.split(":")
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((host, int(port)))
    body = json.dumps({"input": text, "response_format": "pcm"})
    head = f"POST /v1/audio/speech {version}\r\nHost: {host}\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_pcm_equals_the_python_api(speech_api, fake_voice):
    response = create_speech(
        speech_api, TEXT, voice={"id": "any"}, instructions="Whisper.", extra_body={"seed": 3}
    )
    assert response.response.headers["transfer-encoding"] == "chunked"
    assert_close(np.frombuffer(response.content, "<i2") / 32768, fake_voice.speak(TEXT, seed=3))


@pytest.mark.parametrize("format_name", sorted({*OPENAI_FORMATS} - {"pcm"} | {"default"}))
def test_every_openai_format_has_the_whole_duration(speech_api, fake_voice, format_name):
    response_format = openai.omit if format_name == "default" else format_name
    data = create_speech(speech_api, TEXT, response_format=response_format).content
    with av.open(io.BytesIO(data)) as container:
        codec_name = container.streams.audio[0].codec_context.codec.canonical_name
        seconds = sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
    assert codec_name == {"default": "mp3", "wav": "pcm_s16le"}.get(format_name, format_name)
    assert -1e-3 < seconds - len(fake_voice.speak(TEXT)) / 24_000 < 0.1


@pytest.mark.parametrize("format_name", ["pcm", "flac"])
def test_events_carry_the_same_audio_and_the_usage(speech_api, format_name):
    response = create_speech(speech_api, TEXT, response_format=format_name, stream_format="sse")
    assert response.response.headers["content-type"] == "text/event-stream"
    *deltas, done = (json.loads(line[6:]) for line in response.text.split("\n\n")[:-1])
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"}
    audio = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    expected_size = len(create_speech(speech_api, TEXT, response_format=format_name).content)
    assert len(audio) == pytest.approx(expected_size, rel=0.01 * (format_name == "flac"))
    usage = {"input_tokens": 12, "output_tokens": 12 * 9, "total_tokens": 12 * 10}
    assert done == {"type": "speech.audio.done", "usage": usage}


@pytest.mark.parametrize("speed", [0.25, 1.1, 4])
def test_speed_divides_the_duration(speech_api, speed):
    byte_count = len(create_speech(speech_api, TEXT, speed=speed).content)
    assert byte_count == pytest.approx(len(create_speech(speech_api, TEXT).content) / speed, 0.05)


@pytest.mark.parametrize(
    ("text", "options", "param"),
    [
        ("...", {}, None),
        ("REFUSE", {}, None),
        ("", {}, "input"),
        ("a" * 4097, {}, "input"),
        (TEXT, {"response_format": "ogg"}, "response_format"),
        (TEXT, {"stream_format": "json"}, "stream_format"),
        (TEXT, {"speed": 4.01}, "speed"),
        (TEXT, {"speed": 0.24}, "speed"),
        (TEXT, {"voice": {"name": "x"}}, "voice"),
        (TEXT, {"extra_body": {"seed": -1}}, "seed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_request_gets_400_in_openais_shape(speech_api, text, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        create_speech(speech_api, text, **options)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"{", 400),
        (b"\xff", 400),
        (b"[" * 60_000, 400),
        (b'{"input": "a\\ud800"}', 400),
        (b'{"input": "a", "speed": NaN}', 400),
        (b" " * 70_000, 413),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_body_is_rejected(fake_server, data, status):
    actual_status, body = fake_server.fetch_json("/v1/audio/speech", data)
    assert (actual_status, set(body["error"])) == (status, {"message", "type", "param", "code"})


def test_full_server_answers_429_until_a_client_disconnects(fake_server, speech_api):
    with (
        fake_server.connect_socket("/v1/decode") as decode_socket,
        create_speech(speech_api.with_streaming_response, LONG_TEXT),
    ):
        decode_socket.recv()
        with pytest.raises(openai.RateLimitError, match="full") as caught:
            create_speech(speech_api, TEXT)
    assert caught.value.response.headers["retry-after"] == "1"
    fake_server.wait_until_idle()
    assert create_speech(speech_api, TEXT).content


def test_disconnect_cancels_a_response_that_has_sent_nothing(fake_server):
    cancelled_count = fake_server.fetch_metrics().get("rubato_utterances_total cancelled", 0)
    with send_raw_request(fake_server, "HTTP/1.0", LONG_TEXT):
        fake_server.wait_until_busy()
    fake_server.wait_until_idle()
    assert fake_server.fetch_metrics()["rubato_utterances_total cancelled"] == cancelled_count + 1


def test_failure_before_the_first_audio_gets_an_error_status(speech_api):
    with pytest.raises(openai.InternalServerError, match="503"):
        create_speech(speech_api, "CRASH.")
    with pytest.raises(openai.InternalServerError, check=match_code("speech_truncated")):
        create_speech(speech_api, "Hello. TRUNCATE.", response_format="flac")
    assert create_speech(speech_api, TEXT).content


def test_upstream_failure_gets_502_without_its_address(speech_api, fake_voice, monkeypatch):
    def raise_upstream_error(_):
        raise UpstreamError("upstream.invalid is unreachable")

    monkeypatch.setattr(fake_voice.backend, "prepare_segment", raise_upstream_error)
    with pytest.raises(openai.InternalServerError, match="502") as caught:
        create_speech(speech_api, TEXT)
    assert "upstream.invalid" not in str(caught.value)


@pytest.mark.parametrize("stream_format", ["audio", "sse"])
@pytest.mark.parametrize("word", ["CRASH", "TRUNCATE", "REFUSE"])
def test_failure_mid_stream_is_never_a_clean_end(speech_api, word, stream_format):
    text = f"{TEXT} {word}."
    with pytest.raises(openai.APIConnectionError):
        create_speech(speech_api, text, stream_format=stream_format)


def test_failure_mid_stream_sends_an_error_event(speech_api):
    lines = []
    api = speech_api.with_streaming_response
    with (
        create_speech(api, f"{TEXT} TRUNCATE.", stream_format="sse") as response,
        pytest.raises(Exception, match=r"incomplete chunked read|Connection error"),
    ):
        for line in filter(None, response.iter_lines()):
            lines.append(json.loads(line.removeprefix("data: ")))
    assert lines[0]["type"] == "speech.audio.delta"
    assert (lines[-1]["type"], lines[-1]["error"]["code"]) == ("error", "speech_truncated")


@pytest.mark.parametrize(("text", "status"), [(TEXT, b"200"), (f"{TEXT} TRUNCATE.", b"500")])
def test_http_1_0_response_has_a_length(fake_server, text, status):
    with send_raw_request(fake_server, "HTTP/1.0", text) as connection:
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.split()[1] == status
    assert f"content-length: {len(body)}".encode() in head.lower().split(b"\r\n")


@pytest.mark.slow
def test_client_that_stops_reading_loses_its_slot(fake_server, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_TIMEOUT_SECONDS", 0.5)
    with send_raw_request(fake_server, "HTTP/1.1", LONG_TEXT) as connection:
        fake_server.wait_until_busy()
        fake_server.wait_until_idle(120)
        data = connection.makefile("rb").read()
    assert len(data) > 65_536
    assert not data.endswith(b"\r\n0\r\n\r\n")
