"""A launcher's HTTP server: Progress, directives, services and, on the first worker, the startup barrier."""

import contextlib
import socketserver
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from rackline.plan import DocumentError, Progress
from rackline.plan.directive import DIRECTIVE_PATH, NOTIFICATION_PATH, Directive
from rackline.plan.progress import PROGRESS_PATH
from rackline.worker.barrier import StartupBarrier
from rackline.worker.control import ControlChannel
from rackline.worker.fork_server import MODULES_PATH
from rackline.worker.listening import create_listener
from rackline.worker.services import LauncherService

_MAX_DIRECTIVE_BYTES = 16 << 20


@dataclass
class Endpoint:
    """The state that the HTTP server exposes. `barrier` is replaced for each generation."""

    get_progress: Callable[[], Progress]
    channel: ControlChannel
    services: Sequence[LauncherService] = ()
    barrier: StartupBarrier | None = None
    get_preloaded_modules: Callable[[], Sequence[str]] = tuple

    def start_server(self, host: str, port: int) -> socketserver.TCPServer:
        """Serve in a daemon thread. An empty `host` means every address. Raises OSError if the bind fails."""
        server = _EndpointServer((host, port), _RequestHandler, bind_and_activate=False)
        server.endpoint = self
        server.socket.close()
        server.socket = create_listener(host, port)
        threading.Thread(target=server.serve_forever, name="rackline-endpoint", daemon=True).start()
        return server


class _EndpointServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    endpoint: Endpoint


class _RequestHandler(BaseHTTPRequestHandler):
    timeout = 10
    server: _EndpointServer

    def _route_request(self) -> None:
        endpoint, method, path = self.server.endpoint, self.command, self.path
        barrier, channel = endpoint.barrier, endpoint.channel
        if service := next((item for item in endpoint.services if path.startswith(item.path_prefix)), None):
            service.handle_request(self)
        elif (method, path) == ("GET", PROGRESS_PATH):
            channel.record_contact()
            self._write_response(HTTPStatus.OK, endpoint.get_progress().to_json())
        elif (method, path) == ("GET", MODULES_PATH):
            self._write_response(HTTPStatus.OK, " ".join(endpoint.get_preloaded_modules()))
        elif method == "GET" and path.startswith(NOTIFICATION_PATH):
            count = channel.wait_for_notification(path.removeprefix(NOTIFICATION_PATH))
            self._write_response(HTTPStatus.OK, count)
        elif (method, path) == ("POST", NOTIFICATION_PATH):
            channel.add_notification()
            self._write_response(HTTPStatus.NO_CONTENT)
        elif (method, path) == ("POST", DIRECTIVE_PATH):
            self._write_response(self._submit_directive())
        elif method == "POST" and barrier and path.startswith(barrier.path):
            self._handle_arrival(barrier, member=path.removeprefix(barrier.path))
        else:
            self._write_response(HTTPStatus.NOT_FOUND)

    do_GET = do_POST = do_PUT = _route_request

    def _submit_directive(self) -> HTTPStatus:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > _MAX_DIRECTIVE_BYTES:
            return HTTPStatus.BAD_REQUEST
        try:
            directive = Directive.from_json(self.rfile.read(int(length)))
        except DocumentError:
            return HTTPStatus.BAD_REQUEST
        is_accepted = self.server.endpoint.channel.submit_directive(directive)
        return HTTPStatus.NO_CONTENT if is_accepted else HTTPStatus.NOT_FOUND

    def _handle_arrival(self, barrier: StartupBarrier, member: str) -> None:
        if barrier.record_arrival(member):
            self._write_response(HTTPStatus.NO_CONTENT)
            barrier.record_release(member)
        else:
            self._write_response(HTTPStatus.SERVICE_UNAVAILABLE)

    def _write_response(self, status: HTTPStatus, text: str = "") -> None:
        body = text.encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: the container's log is for the script's output."""
