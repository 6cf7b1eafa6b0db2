"""`/v1/speak` and `/v1/decode`, through a real WebSocket client."""

import json
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from helpers.fake_backend import EVENT_DURATION
from helpers.server import receive_until, send_message
from helpers.support import assert_close, make_random_events
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from rubato_sdk import Events
from rubato_sdk.server import limits, speak_route

TEXT = "One two three. Four five."


@contextmanager
def open_speak_socket(server, query=""):
    with server.connect_socket(f"/v1/speak{query}") as socket:
        assert json.loads(socket.recv())["type"] == "ready"
        yield socket


def speak_text(socket, text):
    send_message(socket, "text", text=text)
    send_message(socket, "finish")
    return receive_until(socket, "done")


def receive_failure(socket):
    """Return the audio before the error, its message, and the close code."""
    audio, messages = receive_until(socket, "error")
    assert "done" not in [message["type"] for message in messages]
    with pytest.raises(ConnectionClosedError):
        socket.recv()
    return audio, messages[-1]["error"]["message"], socket.close_code


def test_speech_starts_before_the_text_ends_and_equals_the_python_api(fake_server, fake_voice):
    with open_speak_socket(fake_server, "?seed=2&sample_rate=16000&events=true") as socket:
        for character in TEXT[:-3]:
            send_message(socket, "text", text=character)
        first_audio, first_messages = receive_until(socket, "words")
        audio, messages = speak_text(socket, TEXT[-3:])
    samples = np.frombuffer(first_audio + audio, "<i2") / 32768
    assert_close(samples, fake_voice.speak(TEXT, seed=2, sample_rate=16_000))
    assert messages[-1] == {"type": "done", "seconds": len(samples) / 16_000, "text": TEXT}
    messages = first_messages + messages
    codes = [code for message in messages for code in message.get("codes", [])]
    assert codes == Events.join(list(fake_voice.events(TEXT, seed=2))).codes.tolist()
    words = [word for message in messages for word in message.get("words", [])]
    assert [word["text"] for word in words] == ["One", "two", "three", "Four", "five"]
    character_seconds = EVENT_DURATION / fake_voice.detokenizer.vocabulary.codec.grid
    assert words[1] == {
        "text": "two",
        "start": pytest.approx(4 * character_seconds),
        "end": pytest.approx(7 * character_seconds),
        "start_offset": 4,
        "end_offset": 7,
    }


def test_flush_speaks_an_incomplete_clause(fake_server):
    with open_speak_socket(fake_server) as socket:
        send_message(socket, "text", text="One two")
        send_message(socket, "flush")
        assert receive_until(socket, "words")[1][-1]["words"][0]["text"] == "One"


def test_cancel_reports_the_audio_sent_and_frees_the_slot(fake_server):
    text = f"{TEXT} " * 300
    with open_speak_socket(fake_server) as socket:
        send_message(socket, "text", text=text)
        audio = b"".join(receive_until(socket, "words")[0] for _ in range(6))
        send_message(socket, "cancel")
        send_message(socket, "finish")  # does nothing
        last_audio, messages = receive_until(socket, "cancelled")
        assert fake_server.context.engine.stream_count == 0
        assert messages[-1]["seconds"] == len(audio + last_audio) / 48_000
        assert messages[-1]["text"].startswith("One")
        assert text.startswith(messages[-1]["text"] + " ")
        assert speak_text(socket, "Next.")[1][-1]["text"] == "Next."


def test_cancel_after_done_reports_the_text_that_was_played(fake_server):
    with open_speak_socket(fake_server) as socket:
        messages = speak_text(socket, TEXT)[1]
        assert fake_server.context.admission.stream_count == 0
        words = [word for message in messages for word in message.get("words", [])]
        send_message(socket, "cancel", played_seconds=words[2]["start"])
        expected = {"seconds": pytest.approx(words[2]["start"]), "text": "One two"}
        assert receive_until(socket, "cancelled") == (b"", [{"type": "cancelled"} | expected])


def test_utterance_with_no_words_is_done_at_once(fake_server):
    with open_speak_socket(fake_server) as socket:
        expected = (b"", [{"type": "done", "seconds": 0, "text": ""}])
        assert speak_text(socket, " ") == expected
        speak_text(socket, "One.")
        send_message(socket, "finish")
        assert receive_until(socket, "done") == expected


def test_invalid_message_changes_no_state(fake_server):
    invalid_messages = ["{", "[]", b"\xff", '{"type": "text"}', '{"type": "stop"}']
    invalid_messages.append('{"type": "cancel", "played_seconds": -1}')
    with open_speak_socket(fake_server) as socket:
        send_message(socket, "text", text="On")
        for message in invalid_messages:
            socket.send(message)
        messages = speak_text(socket, "e.")[1]
    assert sum(message["type"] == "error" for message in messages) == len(invalid_messages)
    assert messages[-1]["text"] == "One."


@pytest.mark.parametrize("query", ["speed=9", "sample_rate=16001", "seed=x", "sampel_rate=8000"])
def test_invalid_query_closes_the_socket(fake_server, query):
    with fake_server.connect_socket(f"/v1/speak?{query}") as socket:
        _, message, close_code = receive_failure(socket)
    assert (message.partition(":")[0], close_code) == (query.partition("=")[0], 1008)


@pytest.mark.parametrize(("word", "code"), [("CRASH", 1011), ("TRUNCATE", 1011), ("REFUSE", 1008)])
def test_failure_follows_the_audio_and_closes_the_socket(fake_server, word, code):
    with open_speak_socket(fake_server) as socket:
        send_message(socket, "text", text=f"One. {word}.")
        send_message(socket, "finish")
        audio, _, close_code = receive_failure(socket)
    assert audio
    assert close_code == code


@pytest.mark.parametrize(
    ("module", "name", "value", "expected_message"),
    [
        (limits, "IDLE_TIMEOUT_SECONDS", 0.2, "idle for 0.2 s"),
        (speak_route, "MAX_UTTERANCE_CHARACTERS", 2, "exceeds 2 characters"),
    ],
)
def test_limit_ends_an_utterance(fake_server, monkeypatch, module, name, value, expected_message):
    monkeypatch.setattr(module, name, value)
    with open_speak_socket(fake_server) as socket:
        send_message(socket, "text", text="One")
        _, message, close_code = receive_failure(socket)
    assert expected_message in message
    assert close_code == 1008


def test_oversized_message_closes_the_socket(fake_server):
    with open_speak_socket(fake_server) as socket, pytest.raises(ConnectionClosedError):
        send_message(socket, "text", text="One ")
        send_message(socket, "text", text="a" * 70_000)
        socket.recv()


def test_only_an_open_utterance_holds_a_slot(fake_server):
    with ExitStack() as stack:
        *sockets, rejected = (stack.enter_context(open_speak_socket(fake_server)) for _ in range(3))
        for socket in sockets:
            send_message(socket, "text", text=TEXT)
            receive_until(socket, "words")
        send_message(rejected, "text", text=TEXT)
        assert receive_failure(rejected)[2] == 1013
        decode_socket = stack.enter_context(fake_server.connect_socket("/v1/decode"))
        assert "full" in json.loads(decode_socket.recv())["error"]


def test_decode_continues_after_invalid_messages(fake_server, detokenizer):
    vocabulary = detokenizer.vocabulary
    events = make_random_events(vocabulary.codec, 6)
    ids = vocabulary.to_ids(events).tolist()
    with fake_server.connect_socket("/v1/decode?sample_rate=16000&chunk_samples=320") as socket:
        for message in (ids[:20], [-1], "{", {"a": 1}, b"\0", [*ids[20:], vocabulary.end_id]):
            socket.send(message if isinstance(message, str | bytes) else json.dumps(message))
        replies = list(socket)
    text_replies = [json.loads(reply) for reply in replies if isinstance(reply, str)]
    chunks = [np.frombuffer(reply, "<i2") for reply in replies if isinstance(reply, bytes)]
    assert [list(reply) for reply in text_replies] == [["sample_rate"], *[["error"]] * 4]
    assert set(map(len, chunks[:-1])) == {320}
    assert_close(np.concatenate(chunks) / 32768, detokenizer.decode(events, sample_rate=16_000))


@pytest.mark.parametrize(
    ("path", "origin", "status"),
    [("/v1/speak", "null", 403), ("/v1/decode?depth=x", None, 400), ("/v1/none", None, 404)],
)
def test_handshake_is_denied_with_a_status(fake_server, path, origin, status):
    with (
        pytest.raises(InvalidStatus, match=str(status)),
        fake_server.connect_socket(path, origin=origin),
    ):
        pass
