"""The WebSocket `/v1/encode`, and the page's upload route."""

import numpy as np
import pytest
from helpers.server import receive_until, send_message
from helpers.support import encode_audio_bytes, make_speech
from websockets.exceptions import ConnectionClosed

from rubato_sdk import Events, Tokenizer
from rubato_sdk.audio.writing import to_pcm16

PATH = "/v1/encode?sample_rate=16000"
SPEECH = make_speech(1.7, 16_000)


def encode_locally(tokenizer, samples, **options):
    stream = tokenizer.stream(16_000, **options)
    return stream.push(samples) + stream.finish()


def join_events(messages, codec):
    return Events.join(
        Events(message["durations"], message["codes"], codec)
        for message in messages
        if message["type"] == "events"
    )


def receive_error(socket, close_code):
    """Return the last message's text, and assert that the socket then closes."""
    message = receive_until(socket, "error")[1][-1]["error"]["message"]
    with pytest.raises(ConnectionClosed):
        socket.recv(timeout=60)
    assert socket.close_code == close_code
    return message


def test_events_arrive_before_finish_and_equal_the_python_api(fake_server, tokenizer):
    data = to_pcm16(SPEECH).tobytes()
    with fake_server.connect_socket(PATH) as socket:
        for offset in range(0, len(data), 641):  # splits samples between messages
            socket.send(data[offset : offset + 641])
        messages = receive_until(socket, "events")[1]
        send_message(socket, "finish")
        messages += receive_until(socket, "done")[1]
    expected = encode_locally(tokenizer, to_pcm16(SPEECH))
    assert messages[0]["type"] == "ready"
    assert 0.9 < messages[0]["latency"] <= 1
    assert join_events(messages, expected.codec) == expected
    ids = [token for message in messages[1:-1] for token in message["ids"]]
    assert ids == tokenizer.vocabulary.to_ids(expected).tolist()
    assert messages[-1] == {"type": "done", "seconds": 1.7, "events": 18}


def test_options_apply_and_invalid_messages_change_no_state(fake_server, tiny_mimi):
    options = "&sample_format=float32&depth=3&rate=7.5&latency=0.6"
    data = SPEECH.astype("<f4").tobytes()
    with fake_server.connect_socket(PATH + options) as socket:
        socket.send(data[:60_000])
        socket.send(np.float32([0, np.nan]).tobytes())
        for text in ("[", '{"type": "cancel"}', "[" * 10_000):
            socket.send(text)
        socket.send(data[60_000:-1])
        send_message(socket, "finish")  # inside a sample
        socket.send(data[-1:])
        send_message(socket, "finish")
        messages = receive_until(socket, "done")[1]
    tokenizer = Tokenizer.from_pretrained(tiny_mimi, depth=3, rate=7.5)
    expected = encode_locally(tokenizer, SPEECH, latency=0.6)
    assert join_events(messages, expected.codec) == expected
    assert [message["type"] for message in messages].count("error") == 5


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", "sample_rate"),
        ("sample_rate=100", "sample_rate"),
        ("sample_rate=16000&depth=13", "depth must be an integer from 1 to 12"),
        ("sample_rate=16000&rate=nan", "event rate"),
        ("sample_rate=16000&latency=0.1", "latency must be at least"),
        ("sample_rate=16000&sample_format=mp3", "sample_format"),
        ("sample_rate=16000&channels=2", "channels"),
    ],
)
def test_invalid_parameter_closes_the_socket(fake_server, query, expected):
    with fake_server.connect_socket(f"/v1/encode?{query}") as socket:
        assert expected in receive_error(socket, 1008)


def test_full_server_refuses_and_a_disconnection_frees_the_slot(fake_server):
    with fake_server.connect_socket(PATH) as first:
        receive_until(first, "ready")
        with fake_server.connect_socket(PATH) as second:  # it weighs as much as two speech streams
            assert "full" in receive_error(second, 1013)
    fake_server.wait_until_idle()
    with fake_server.connect_socket(PATH) as socket:
        send_message(socket, "finish")
        assert receive_until(socket, "done")[1][-1]["events"] == 0


def test_audio_far_ahead_of_real_time_is_refused(fake_server, monkeypatch):
    monkeypatch.setattr("rubato_sdk.server.encode_route.MAX_BURST_SECONDS", 1)
    with fake_server.connect_socket(PATH) as socket:
        socket.send(bytes(64_000))
        assert "ahead of real time" in receive_error(socket, 1008)


def test_idle_client_is_disconnected(fake_server, monkeypatch):
    monkeypatch.setattr("rubato_sdk.server.limits.IDLE_TIMEOUT_SECONDS", 0.2)
    with fake_server.connect_socket(PATH) as socket:
        assert "idle" in receive_error(socket, 1008)


def test_upload_gives_the_offline_events(fake_server, tokenizer):
    data = encode_audio_bytes(SPEECH, 16_000)
    status, reply = fake_server.fetch_json("/api/encode?rate=5", data)
    expected = tokenizer.with_rate(5).encode(data)
    assert (status, reply["seconds"]) == (200, 1.7)
    assert Events(reply["durations"], reply["codes"], expected.codec).with_depth(8) == expected


@pytest.mark.parametrize(
    ("query", "data", "expected_status"),
    [
        ("", b"not audio", 400),
        ("?rate=99", encode_audio_bytes(SPEECH, 16_000), 400),
        ("", encode_audio_bytes(np.zeros(61 * 8000), 8000, "FLAC"), 413),
    ],
    ids=["format", "rate", "length"],
)
def test_invalid_upload_is_refused(fake_server, query, data, expected_status):
    assert fake_server.fetch_json(f"/api/encode{query}", data)[0] == expected_status
