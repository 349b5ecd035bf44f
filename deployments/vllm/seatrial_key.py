"""Makes a vLLM server demand `VLLM_API_KEY` on every route but `/health`.

vLLM's own check leaves out the control routes, with which anyone could replace the weights. Put this folder on the
server's PYTHONPATH, and start it with `--middleware seatrial_key.RequireKey`.
"""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

_MIN_KEY_LENGTH = 16


class RequireKey:
    """ASGI middleware."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        key = os.environ.get("VLLM_API_KEY", "").strip()
        if len(key) < _MIN_KEY_LENGTH:
            raise ValueError(f"Set VLLM_API_KEY to a secret of at least {_MIN_KEY_LENGTH} characters.")
        self._app = app
        self._expected = f"Bearer {key}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": [(b"content-length", b"0")]})
            await send({"type": "http.response.body"})

    def _has_key(self, scope: dict[str, Any]) -> bool:
        given = dict(scope["headers"]).get(b"authorization", b"")
        return hmac.compare_digest(given, self._expected)
