"""The dashboard's static files, and the security headers of every response."""

import base64
import hashlib
import re
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_DASHBOARD_DIRECTORY = Path(__file__).parent / "dashboard"
_INDEX_HTML = (_DASHBOARD_DIRECTORY / "index.html").read_text(encoding="utf-8")
_IMPORT_MAP: str = re.findall(r'<script type="importmap">(.*?)</script>', _INDEX_HTML)[0]
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    f"script-src 'self' 'sha256-{base64.b64encode(hashlib.sha256(_IMPORT_MAP.encode()).digest()).decode()}'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
_SECURITY_HEADERS = [
    (b"content-security-policy", "; ".join(_CONTENT_SECURITY_POLICY).encode()),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


class SecurityHeadersMiddleware:
    """Adds the security headers. API responses are never cached, and static files are revalidated."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cache_control = b"no-cache" if scope["path"].startswith("/static/") else b"no-store"
                headers = [header for header in message["headers"] if header[0] != b"cache-control"]
                message["headers"] = [*headers, *_SECURITY_HEADERS, (b"cache-control", cache_control)]
            await send(message)

        await self._app(scope, receive, send_with_headers)


def mount_dashboard(app: FastAPI) -> None:
    """Serve the dashboard's page at `/` and its files under `/static`."""

    @app.get("/", name="dashboard", include_in_schema=False)
    async def get_dashboard() -> HTMLResponse:
        return HTMLResponse(_INDEX_HTML)

    app.mount("/static", StaticFiles(directory=_DASHBOARD_DIRECTORY), name="static")
