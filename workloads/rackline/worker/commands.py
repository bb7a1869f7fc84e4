"""Classifies a command by its arguments, without reading any file."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

_LAUNCHER_INVOCATION = re.compile(
    r"(?<![\w.-])(torchrun|torch\.distributed\.(run|launch)|accelerate(\s+|-|\.commands\.)launch)(?![\w.-])"
    r"|(^|[;&|(]\s*|\bexec\s+)(\S*/)?deepspeed\s",
    re.MULTILINE,
)
_SHELL_COMMENT = re.compile(r"(^|\s)#.*", re.MULTILINE)


def is_python(program: str) -> bool:
    """Return whether `program` is the name or path of a Python interpreter."""
    return re.fullmatch(r"python[\d.]*t?", PurePosixPath(program).name) is not None


def is_launcher_command(command: Sequence[str]) -> bool:
    """Return whether `command` names torchrun, `accelerate launch` or deepspeed, also in a shell line.

    This only selects how the command is first started. CommandRunner corrects a wrong answer from what the
    processes report.
    """
    if is_python(command[0]):
        if "-c" in command[:2]:
            return False
        # The script or module, and its subcommand. Later words are the script's own arguments.
        program, *arguments = [word for word in command[1:] if not word.startswith("-")] or [""]
        return bool(_LAUNCHER_INVOCATION.match(" ".join([PurePosixPath(program).name, *arguments[:1]])))
    texts = (" ".join(command), *command)
    return any(_LAUNCHER_INVOCATION.search(_SHELL_COMMENT.sub("", text)) for text in texts)
