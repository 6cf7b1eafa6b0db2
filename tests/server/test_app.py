"""The whole app: authentication, voices, metrics, logs, admission by load and the drain."""

import logging
import shutil
from contextlib import ExitStack

import openai
import pytest
from helpers.fake_backend import EVENT_DURATION, FakeBackend
from helpers.server import create_speech, match_code, receive_until, run_test_server, send_message
from helpers.support import SAMPLE, make_random_events, wait_until
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from rubato_sdk import InputError
from rubato_sdk.server import ServerSettings, create_app
from rubato_sdk.server.voices import read_transcript
from rubato_sdk.tts import Voice

LONG_TEXT = "This sentence repeats many times. " * 120


def test_models_and_unknown_routes(fake_server):
    with fake_server.create_client() as client:
        (model,) = client.models.list()
        assert (model.id, model.object, model.owned_by) == ("rubato", "model", "rubato")
        assert client.models.retrieve("rubato") == model
        with pytest.raises(openai.NotFoundError, check=match_code("model_not_found")):
            client.models.retrieve("tts-1")
    assert fake_server.fetch_json("/v1/none")[1]["error"]["message"] == "Not Found"


def test_api_key_guards_everything_but_health(fake_voice):
    with run_test_server(fake_voice, api_key="secret", capacity=1) as server:
        assert create_speech(server.create_client().audio.speech, "Hi.").content
        assert server.fetch_text("/", Host="replica.invalid")[0] == 200
        with server.connect_socket("/v1/speak") as socket:
            assert "ready" in socket.recv()
        server.api_key = "wrong"
        with pytest.raises(
            openai.AuthenticationError, check=match_code("invalid_api_key")
        ) as caught:
            create_speech(server.create_client().audio.speech, "Hi.")
        assert caught.value.response.headers["www-authenticate"].startswith("Basic")
        for path in ("/", "/metrics", "/v1/models", "/api/status"):
            assert server.fetch_text(path)[0] == 401
        for path in ("/v1/speak", "/v1/decode"):
            with pytest.raises(InvalidStatus, match="401"), server.connect_socket(path):
                pass
        assert server.fetch_json("/health") == (200, {"status": "ok"})


def test_named_voices_select_their_prompts(fake_voice, tokenizer, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "Zoe\u0308 v1.2.flac")
    (tmp_path / "Zoe\u0308 v1.2.txt").write_bytes(b"\xef\xbb\xbfSome sounds\r\nhurry past.\r\n")
    default_events = make_random_events(tokenizer.vocabulary.codec, 5)
    default_events.save(tmp_path / "default.rubato")
    (tmp_path / "._default.wav").write_bytes(b"metadata")

    def get_prompt(name):
        create_speech(speech_api, "Hi.", voice=name)
        return fake_voice.backend.added_segments[-1].voice

    with run_test_server(fake_voice, voices_directory=tmp_path, capacity=1) as server:
        speech_api = server.create_client().audio.speech
        voices = server.fetch_json("/v1/audio/voices")[1]["data"]
        assert [voice["id"] for voice in voices] == ["default", "Zoë v1.2"]
        assert get_prompt({"id": "Zoë v1.2"}) == (
            tokenizer.encode(SAMPLE),
            "Some sounds hurry past.",
        )
        assert get_prompt("alloy") == get_prompt("default") == (default_events, None)
        for name in ("Zoe", str(SAMPLE)):
            with pytest.raises(openai.BadRequestError, check=match_code("voice_not_found")):
                get_prompt(name)


@pytest.mark.parametrize(
    ("file_names", "message"),
    [([], "no recording"), (["a.wav", "a.mp3"], "same voice name"), (["a.wav"], "the voice 'a'")],
)
def test_invalid_voices_directory_fails_at_startup(fake_voice, tmp_path, file_names, message):
    for name in file_names:
        (tmp_path / name).write_bytes(b"not audio")
    with pytest.raises(InputError, match=message):
        create_app(fake_voice, settings=ServerSettings(voices_directory=tmp_path))


def test_voices_need_a_model_that_takes_prompts(detokenizer, tmp_path):
    voice = Voice(FakeBackend(detokenizer.vocabulary, accepts_voice_prompt=False), detokenizer)
    with pytest.raises(InputError, match="takes no voice prompt"):
        create_app(voice, settings=ServerSettings(voices_directory=tmp_path))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_transcript_in_another_encoding_is_rejected(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("Café" if encoding == "latin-1" else "Cafe", encoding)
    with pytest.raises(InputError, match="not UTF-8"):
        read_transcript(tmp_path / "a.txt")


def test_callers_pool_sets_the_capacity_and_stays_open(fake_voice, detokenizer):
    with detokenizer.pool(3) as pool:
        with run_test_server(fake_voice, pool) as server, server.connect_socket("/v1/decode") as ws:
            ws.recv()
            assert (pool.streams, server.fetch_metrics()["rubato_capacity"]) == (1, 3)
        pool.open().cancel()


def test_metrics_count_requests_and_logs_omit_their_content(fake_voice, caplog):
    caplog.set_level(logging.DEBUG, "rubato_sdk")
    with run_test_server(fake_voice, api_key="private-key", capacity=1) as server:
        speech_api = server.create_client().audio.speech
        response = create_speech(speech_api, "Hi private.", voice="private")
        for text in ("private REFUSE.", "private CRASH.", "private TRUNCATE."):
            with pytest.raises(openai.APIError):
                create_speech(speech_api, text)
        server.fetch_text("/private?private")
        server.wait_until_idle()
        metrics = server.fetch_metrics()
        server.context.engine.close()
        assert server.fetch_text("/health")[0] == 503
    for status in ("200", "400", "503", "aborted"):
        assert metrics[f"rubato_requests_total /v1/audio/speech {status}"] == 1
    assert metrics["rubato_utterances_total completed"] == 1
    assert metrics["rubato_utterances_total failed"] == 2
    assert metrics["rubato_first_audio_seconds_count"] == 2
    event_seconds = EVENT_DURATION / fake_voice.detokenizer.vocabulary.codec.grid
    assert metrics["rubato_audio_seconds_total"] == pytest.approx((11 + 3) * event_seconds)
    request_id = response.response.headers["x-request-id"]
    assert f"request_id={request_id} route=/v1/audio/speech status=200" in caplog.text
    assert "MemoryError" in caplog.text
    assert "private" not in caplog.text + str(metrics)


@pytest.mark.slow
def test_load_limits_admission_below_the_capacity(detokenizer):
    vocabulary = detokenizer.vocabulary
    # Each stream takes a quarter of real time, so four would underrun.
    backend = FakeBackend(vocabulary, segment_seconds=0.25 / vocabulary.rate)
    with (
        run_test_server(Voice(backend, detokenizer), admission="load") as server,
        ExitStack() as stack,
    ):
        speech_api = server.create_client().audio.speech.with_streaming_response
        with pytest.raises(openai.RateLimitError):
            for _ in range(16):
                stack.enter_context(create_speech(speech_api, LONG_TEXT))
        assert "full" in stack.enter_context(server.connect_socket("/v1/decode")).recv()
        metrics = server.fetch_metrics()
    assert 1 <= metrics["rubato_streams"] < 8
    assert metrics["rubato_rejections_total"] == 2


def test_drain_finishes_open_streams_and_refuses_new_ones(fake_voice):
    with (
        run_test_server(fake_voice, capacity=2) as server,
        server.connect_socket("/v1/speak") as socket,
        server.connect_socket("/v1/speak") as idle_socket,
    ):
        send_message(socket, "text", text="One two. Three")
        receive_until(socket, "words")
        server.runner.request_stop()
        assert server.fetch_text("/health")[0] == 503
        with pytest.raises(openai.InternalServerError, check=match_code("draining")):
            create_speech(server.create_client().audio.speech, "Hi.")
        send_message(socket, "finish")
        assert receive_until(socket, "done")[1][-1]["text"] == "One two. Three"
        wait_until(lambda: idle_socket.close_code == 1012)


def test_drain_timeout_aborts_open_streams(fake_voice):
    with (
        run_test_server(fake_voice, capacity=2, drain_seconds=0.1) as server,
        server.connect_socket("/v1/speak") as socket,
        create_speech(
            server.create_client().audio.speech.with_streaming_response, LONG_TEXT
        ) as response,
    ):
        send_message(socket, "text", text="One two. Three")
        receive_until(socket, "words")
        server.runner.request_stop()
        with pytest.raises(ConnectionClosedError, match="1012"):
            receive_until(socket, "done")
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            response.read()
