"""Encodes 16-bit PCM incrementally, in the response formats of OpenAI's speech endpoint."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import av
import soundfile
from numpy.typing import NDArray

from rubato_sdk.audio.writing import build_wav_stream_header

_BITRATE = 96_000
_OGG_PAGE_MICROSECONDS = 20_000  # FFmpeg's default page buffers a second of audio


class AudioEncoder:
    """Encodes mono audio at `sample_rate`. This base class gives raw little-endian PCM."""

    def __init__(self, sample_rate: int) -> None:
        self.sample_rate = sample_rate

    def encode_chunk(self, samples: NDArray[Any]) -> bytes:
        """Append int16 `[samples]`, and return the bytes that are ready, if any."""
        return samples.tobytes()

    def finish(self) -> bytes:
        """Return the remaining bytes."""
        return b""

    def close(self) -> None:
        """Release the encoder, whether or not it has finished."""


class _WavEncoder(AudioEncoder):
    def __init__(self, sample_rate: int) -> None:
        super().__init__(sample_rate)
        self._pending_header = build_wav_stream_header(sample_rate)

    def encode_chunk(self, samples: NDArray[Any]) -> bytes:
        return self.finish() + samples.tobytes()

    def finish(self) -> bytes:
        header = self._pending_header
        self._pending_header = b""
        return header


class _FlacEncoder(AudioEncoder):
    """Returns everything from `finish`, since many readers need the header's sample count."""

    def __init__(self, sample_rate: int) -> None:
        super().__init__(sample_rate)
        self._buffer = io.BytesIO()
        self._file = soundfile.SoundFile(self._buffer, "w", sample_rate, 1, "PCM_16", format="FLAC")

    def encode_chunk(self, samples: NDArray[Any]) -> bytes:
        self._file.write(samples)
        return b""

    def finish(self) -> bytes:
        self.close()
        return self._buffer.getvalue()

    def close(self) -> None:
        self._file.close()


class _OutputPipe:
    """A file that can't seek, so that a muxer never rewrites bytes that were sent."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def pop_bytes(self) -> bytes:
        data = b"".join(self._parts)
        self._parts.clear()
        return data


class _FfmpegEncoder(AudioEncoder):
    def __init__(self, muxer: str, codec: str, sample_rate: int, **muxer_options: str) -> None:
        super().__init__(sample_rate)
        self._pipe = _OutputPipe()
        options = {"flush_packets": "1"} | muxer_options
        self._container = av.open(self._pipe, "w", format=muxer, container_options=options)
        self._stream: Any = self._container.add_stream(codec, rate=sample_rate, layout="mono")
        self._stream.cctx.bit_rate = _BITRATE
        self._sample_count = 0

    def encode_chunk(self, samples: NDArray[Any]) -> bytes:
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = self.sample_rate
        frame.pts = self._sample_count
        self._sample_count += len(samples)
        self._container.mux(self._stream.encode(frame))
        return self._pipe.pop_bytes()

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self.close()
        return self._pipe.pop_bytes()

    def close(self) -> None:
        self._container.close()


@dataclass(frozen=True)
class AudioFormat:
    """A `response_format`. If `sample_rate` is None, it takes the voice's."""

    media_type: str
    create_encoder: Callable[[int], AudioEncoder]
    sample_rate: int | None = None


RESPONSE_FORMATS = {
    # A streamed MP3 has no length header; its constant bitrate gives players the duration.
    "mp3": AudioFormat(
        "audio/mpeg",
        partial(_FfmpegEncoder, "mp3", "libmp3lame", id3v2_version="0", write_xing="0"),
    ),
    "opus": AudioFormat(
        "audio/ogg",
        partial(_FfmpegEncoder, "ogg", "libopus", page_duration=str(_OGG_PAGE_MICROSECONDS)),
        48_000,
    ),
    "aac": AudioFormat("audio/aac", partial(_FfmpegEncoder, "adts", "aac")),
    "flac": AudioFormat("audio/flac", _FlacEncoder),
    "wav": AudioFormat("audio/wav", _WavEncoder),
    "pcm": AudioFormat("audio/pcm", AudioEncoder, 24_000),  # OpenAI's clients assume this rate
}
