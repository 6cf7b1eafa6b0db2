"""`rubato serve --upstream` between the real `openai` client and a real `llama-server`."""

import httpx2
import numpy as np
import openai
import pytest
from helpers.server import create_speech, run_server_process
from helpers.support import assert_close
from helpers.upstream_servers import (
    API_KEY,
    make_llama_server,
    save_random_adapter,
    save_upstream_model,
)

from rubato_sdk.lm.gguf_export import export_gguf
from rubato_sdk.tts import Voice

SENTENCE = "Some sounds hurry past."


def fetch_audio(speech_api):
    return np.frombuffer(create_speech(speech_api, SENTENCE).content, "<i2") / 32768


@pytest.mark.slow
def test_a_killed_upstream_fails_the_stream_and_the_server_recovers(
    tiny_mimi, tmp_path, monkeypatch
):
    monkeypatch.setenv("RUBATO_UPSTREAM_API_KEY", API_KEY)
    directory = tmp_path / "adapter"
    save_upstream_model(tmp_path / "base", f"mimi-warp:{tiny_mimi}")
    save_random_adapter(tmp_path / "base", directory)
    export_gguf(directory, tmp_path / "model.gguf")
    log_path = tmp_path / "serve.log"
    with (
        make_llama_server(tmp_path / "model.gguf") as upstream,
        run_server_process(
            log_path, directory, "--upstream", upstream.url, "--admission=capacity"
        ) as server,
    ):
        speech_api = server.create_client().audio.speech
        expected = Voice.from_pretrained(directory, upstream=upstream.url).speak(SENTENCE)
        assert_close(fetch_audio(speech_api), expected.clip(-1, 1), 1e-3)

        text = f"{SENTENCE} " * 150
        with create_speech(speech_api.with_streaming_response, text, speed=0.9) as response:
            chunks = response.iter_bytes()
            assert next(chunks)
            upstream.kill()
            with pytest.raises((openai.APIError, httpx2.TransportError)):
                list(chunks)
        with pytest.raises(openai.InternalServerError, match="502"):
            create_speech(speech_api, SENTENCE)
        server.wait_until_idle()

        upstream.start()
        assert_close(fetch_audio(speech_api), expected.clip(-1, 1), 1e-3)
    assert API_KEY not in log_path.read_text()
