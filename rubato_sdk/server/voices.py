"""Named voices, from a directory of prompt recordings."""

from __future__ import annotations

import unicodedata
from http import HTTPStatus
from pathlib import Path

from rubato_sdk.audio.suffixes import AUDIO_SUFFIXES
from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.server.errors import ApiError
from rubato_sdk.tts import Voice, VoicePrompt

DEFAULT_VOICE = "default"
_OPENAI_VOICES = frozenset(
    {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx"}
    | {"sage", "shimmer", "verse"}
)
_PROMPT_SUFFIXES = AUDIO_SUFFIXES | {".rubato"}
_MAX_TRANSCRIPT_BYTES = 1 << 14


class VoiceCatalog:
    """Encodes each recording in `directory` once. Raises `InputError` if one is unusable."""

    def __init__(self, voice: Voice, directory: PathLike | None) -> None:
        self.prompts: dict[str, VoicePrompt] = {}
        if directory is None:
            return
        if not voice.backend.accepts_voice_prompt:
            raise InputError(f"this model takes no voice prompt, so it can't use {directory}")
        for name, path in find_prompt_files(Path(directory)).items():
            transcript = read_transcript(path.with_suffix(".txt"))
            try:
                self.prompts[name] = voice.encode_prompt(path, transcript)
            except InputError as error:
                raise InputError(f"the voice {name!r} in {directory}: {error}") from error

    @property
    def names(self) -> list[str]:
        """The default voice, and then the others in order."""
        return list(dict.fromkeys([DEFAULT_VOICE, *self.prompts]))

    def get_prompt(self, name: str) -> VoicePrompt | None:
        """Return the prompt of `name`, or None for the model's own voice.

        OpenAI's names select the default voice, as does any name if there are no prompts. Raises
        `ApiError` for another name.
        """
        name = unicodedata.normalize("NFC", name)
        if name in self.prompts:
            return self.prompts[name]
        if not self.prompts or name == DEFAULT_VOICE or name in _OPENAI_VOICES:
            return self.prompts.get(DEFAULT_VOICE)
        message = f"the voice {name!r:.80} does not exist: /v1/audio/voices lists the voices"
        raise ApiError(HTTPStatus.BAD_REQUEST, message, param="voice", code="voice_not_found")


def find_prompt_files(directory: Path) -> dict[str, Path]:
    """Return the recordings and event files in `directory` by stem, except for hidden ones."""
    if not directory.is_dir():
        raise InputError(f"the voices directory {directory} is not a directory")
    paths: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.suffix.lower() not in _PROMPT_SUFFIXES:
            continue
        if not path.stem.isprintable():
            raise InputError(f"the name of the voice {path.name!a} is not printable UTF-8")
        name = unicodedata.normalize("NFC", path.stem)  # macOS may decompose file names
        if paths.setdefault(name, path) != path:
            raise InputError(f"{paths[name]} and {path} have the same voice name")
    if not paths:
        raise InputError(f"the voices directory {directory} has no recording")
    return paths


def read_transcript(path: Path) -> str | None:
    """Return the text of the UTF-8 file `path` on one line, or None if it is missing or blank."""
    if not path.exists():
        return None
    if path.stat().st_size > _MAX_TRANSCRIPT_BYTES:
        raise InputError(f"the transcript {path} exceeds {_MAX_TRANSCRIPT_BYTES:,} bytes")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"the transcript {path} is not UTF-8: {error.reason}") from error
    if "\0" in text:
        raise InputError(f"the transcript {path} is not UTF-8 text: it contains a null byte")
    return " ".join(text.split()) or None
