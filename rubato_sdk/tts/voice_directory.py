"""Identifies a directory from `rubato train tts`. This module does not require the tts extra."""

from __future__ import annotations

from rubato_sdk.config.hub import BUNDLED_MODELS

BUNDLED_VOICE = BUNDLED_MODELS / "voice"
RECORD_FILE = "voice.json"
