"""`rubato serve`."""

from __future__ import annotations

import gc
import logging
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rubato_sdk.cli import options
from rubato_sdk.errors import InputError
from rubato_sdk.runtime.process import configure_process

_GC_THRESHOLD = 10_000

logger = logging.getLogger(__name__)


def run_serve(
    voice_directory: Annotated[
        Path | None,
        Argument(
            metavar="[VOICE]",
            help="A directory from `rubato train tts` or `rubato train lm`. [default: bundled]",
        ),
    ] = None,
    host: Annotated[
        str, Option(help="The address to bind. Any but loopback needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            envvar="RUBATO_API_KEY", help="The key that clients must send. Prefer the variable."
        ),
    ] = None,
    voices_directory: Annotated[
        Path | None,
        Option("--voices", help="Named voices: NAME.wav, with its transcript in NAME.txt."),
    ] = None,
    capacity: Annotated[int, Option(help="The maximum number of concurrent streams.")] = 16,
    admission: Annotated[
        str,
        Option(help="load: admit only what runs in real time. capacity: admit up to --capacity."),
    ] = "load",
    drain_seconds: Annotated[
        float, Option(help="How long SIGTERM waits for open streams to end.")
    ] = 30,
    model_name: Annotated[str, Option(help="The id in /v1/models.")] = "rubato",
    upstream: Annotated[
        str | None, Option(metavar="URL", help="A vLLM or llama.cpp server that runs the LM.")
    ] = None,
    upstream_model: Annotated[
        str | None, Option(help="The model's name on the upstream. [default: its only one]")
    ] = None,
    upstream_timeout: Annotated[
        float, Option(help="The seconds that the upstream may take for each token.")
    ] = 30,
    vocoder: options.Vocoder = None,
    device: options.Device = None,
    dtype: options.DecoderDtype = "auto",
) -> None:
    """Serve a voice with OpenAI's speech API, WebSockets for live text and audio, and a page."""
    if upstream is not None and voice_directory is None:
        raise InputError("--upstream requires VOICE, the directory of the model that it runs")
    if upstream is None and upstream_model is not None:
        raise InputError("--upstream-model requires --upstream")
    from rubato_sdk.server import ServerSettings, create_app
    from rubato_sdk.server.runner import DrainingServer, bind_socket
    from rubato_sdk.tts import Voice
    from rubato_sdk.tts.upstream_config import Upstream

    settings = ServerSettings(
        host=host,
        api_key=api_key,
        capacity=capacity,
        admission=admission,
        voices_directory=voices_directory,
        model_name=model_name,
        device=device,
        drain_seconds=drain_seconds,
    )
    upstream_config = None
    if upstream is not None:
        upstream_config = Upstream(upstream, model=upstream_model, timeout=upstream_timeout)
    _configure_logging()
    with bind_socket(host, port) as listener:  # a port in use fails before the model loads
        voice = Voice.from_pretrained(
            voice_directory, vocoder=vocoder, device=device, dtype=dtype, upstream=upstream_config
        )
        configure_process()
        server = DrainingServer(create_app(voice, settings=settings))
        configure_process()  # encoding the voice prompts restarts this thread's OpenMP threads
        gc.freeze()  # a full collection of the loaded modules would stall every stream
        gc.set_threshold(_GC_THRESHOLD)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: server.request_stop())
        listener.listen()
        url_host = f"[{host}]" if ":" in host else host
        logger.info("serving on http://%s:%d", url_host, listener.getsockname()[1])
        server.run([listener])
        gc.unfreeze()  # Triton prints a leak report unless its objects are collected


def _configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("rubato_sdk").setLevel(logging.INFO)
    # uvicorn's tracebacks repeat failures that the app has logged, and could quote a request.
    logging.getLogger("uvicorn.error").addFilter(lambda record: not record.exc_info)
