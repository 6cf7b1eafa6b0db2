"""Text to speech: the bundled voice, any trained language model, or an upstream server."""

from rubato_sdk.tts.backend import VoicePrompt
from rubato_sdk.tts.engine import SpeechEngine
from rubato_sdk.tts.speech_stream import SpeechStream
from rubato_sdk.tts.timeline import SpeechProgress, WordTimestamp
from rubato_sdk.tts.upstream_config import Upstream
from rubato_sdk.tts.voice import Voice

__all__ = [
    "SpeechEngine",
    "SpeechProgress",
    "SpeechStream",
    "Upstream",
    "Voice",
    "VoicePrompt",
    "WordTimestamp",
]
