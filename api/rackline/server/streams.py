"""Ends streaming responses when the caller's permission is revoked or the server shuts down."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rackline.server.backend import ResourceAttributes, Session

logger = logging.getLogger(__name__)

_REAUTHORIZE_INTERVAL_SECONDS = 1.0
_CLOSE_TIMEOUT_SECONDS = 1.0


class StreamInterruptedError(Exception):
    """The source of a stream failed after the response had started."""


@dataclass(frozen=True)
class _StreamGrant:
    session: Session
    attributes: ResourceAttributes
    is_endless: bool


async def authorize_stream(
    request: Request, session: Session, attributes: ResourceAttributes, *, is_endless: bool = False
) -> None:
    """Authorize `attributes` now, and periodically while the response to `request` is open.

    Ending a stream early aborts its connection, so that the client can detect the truncation. A stream with
    `is_endless` cannot be truncated, so it completes normally if the client is reading.
    """
    await session.authorize(attributes)
    request.state.stream_grant = _StreamGrant(session, attributes, is_endless)


class StreamAuthorizationMiddleware:
    """Enforces `authorize_stream` from a separate task, because an unread stream blocks in `send`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        monitor_task: asyncio.Task[bool] | None = None

        async def send_and_monitor(message: Message) -> None:
            nonlocal monitor_task
            await send(message)
            if message["type"] == "http.response.start":
                if grant := scope["state"].get("stream_grant"):
                    monitor_task = asyncio.create_task(
                        _monitor_stream(grant, scope["app"].state.closing, deadline)
                    )
            elif monitor_task and not message.get("more_body"):
                monitor_task.cancel()

        try:
            async with asyncio.timeout(None) as deadline:
                await self._app(scope, receive, send_and_monitor)
        except StreamInterruptedError as error:
            logger.warning("Stream %s was interrupted: %s", scope["path"], error)
            await _abort_connection(receive)
        except TimeoutError:
            if not (monitor_task and deadline.expired()):
                raise
            if not (await monitor_task and await _complete_response(send)):
                await _abort_connection(receive)
        finally:
            if monitor_task:
                monitor_task.cancel()


async def _monitor_stream(grant: _StreamGrant, closing: asyncio.Event, deadline: asyncio.Timeout) -> bool:
    """Expire `deadline` when the stream must end. Return whether its response may complete normally."""
    can_complete = grant.is_endless
    try:
        while not closing.is_set():
            await grant.session.authorize(grant.attributes)
            with suppress(TimeoutError):
                await asyncio.wait_for(closing.wait(), _REAUTHORIZE_INTERVAL_SECONDS)
    except HTTPException as error:
        if error.status_code not in (401, 403):
            logger.warning("Cannot reauthorize a stream: %s", error.detail)
            can_complete = False
    deadline.reschedule(0)
    return can_complete


async def _complete_response(send: Send) -> bool:
    """Send the end of the response. Return False if the client does not read it in time."""
    try:
        await asyncio.wait_for(send({"type": "http.response.body"}), _CLOSE_TIMEOUT_SECONDS)
    except TimeoutError:
        return False
    return True


async def _abort_connection(receive: Receive) -> None:
    # ASGI has no abort message, and uvicorn's own close waits until the client has read the write buffer.
    # `receive` is a bound method of uvicorn's request cycle, which holds the transport.
    receive.__self__.transport.abort()  # type: ignore[attr-defined]
    while (await receive())["type"] != "http.disconnect":
        pass
