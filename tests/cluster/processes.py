"""Background processes that cannot outlive the test run, even if it is killed."""

import itertools
import os
import random
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster.tools import find_program
from tests.cluster.waiting import wait_until

_PORT_RANGE = range(12_000, 28_000, 4)
"""Below the ephemeral range. The step keeps a job's three adjacent ports apart from the next job's."""

# The kernel sends the parent-death signal when the spawning *thread* ends, so one thread spawns them all.
_spawn_executor = ThreadPoolExecutor(max_workers=1)


def _generate_ports() -> Iterator[int]:
    """Yield this xdist worker's share of _PORT_RANGE cyclically, from a random start."""
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    ports = _PORT_RANGE[worker_index % worker_count :: worker_count]
    return itertools.islice(itertools.cycle(ports), random.SystemRandom().randrange(len(ports)), None)


_candidate_ports = _generate_ports()


def find_free_port() -> int:
    """Return a free port that neither another call nor an outgoing connection can take before it is bound."""
    while True:
        port = next(_candidate_ports)
        with socket.socket() as test_socket:
            try:
                test_socket.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


class Daemon:
    """A command that can be started, killed and started again, with its output appended to `log`."""

    def __init__(
        self,
        command: Sequence[object],
        log: Path,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ):
        self.command = [str(argument) for argument in command]
        self.log = log
        self.env = env
        self.pass_fds = pass_fds
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> Daemon:
        setpriv = find_program("setpriv", "install util-linux")
        with self.log.open("ab") as log:
            self.process = _spawn_executor.submit(
                subprocess.Popen,
                [setpriv, "--pdeathsig", "KILL", *self.command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                pass_fds=self.pass_fds,
                start_new_session=True,
            ).result()
        return self

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def wait_until(self, predicate: Callable[[], object], timeout: float = 180) -> None:
        """Wait until `predicate` is true. Raises RuntimeError with the log tail if the process exits."""

        def poll_predicate() -> object:
            if self.process.poll() is not None:
                raise RuntimeError(
                    f"{self.command[0]} exited {self.process.returncode}:\n{self.read_log_tail()}"
                )
            return predicate()

        wait_until(poll_predicate, lambda: f"{self.command[0]}:\n{self.read_log_tail()}", timeout)

    def read_log_tail(self, character_count: int = 4000) -> str:
        return self.log.read_text(errors="replace")[-character_count:]

    def __enter__(self) -> Daemon:
        return self.start()

    def __exit__(self, *exception_info: object) -> None:
        self.kill()
