"""The server of `rubato serve`: OpenAI's speech API, WebSockets, metrics and a page."""

from rubato_sdk.errors import require_extra

with require_extra("serve"):
    from rubato_sdk.server.app import create_app
    from rubato_sdk.server.settings import ServerSettings

__all__ = ["ServerSettings", "create_app"]
