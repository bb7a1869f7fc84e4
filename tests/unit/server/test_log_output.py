import asyncio
import io

from rich.console import Console

from rackline.cli.run_view import RunDisplay
from rackline.client.follow import LogCursor


def test_reopened_log_yields_each_line_once():
    timestamps = ["00.900000000", "01.200000000", "01.100000000", "01.300000000", "02.000000000"]
    lines = [f"2030-01-01T00:00:{timestamp}Z same text\n".encode() for timestamp in timestamps]
    cursor = LogCursor()
    assert [cursor.consume_line(line) for line in lines[:3]] == [b"same text\n"] * 3
    assert cursor.since.isoformat() == "2030-01-01T00:00:01+00:00"
    cursor.mark_reopened()
    assert [cursor.consume_line(line) for line in lines[1:]] == [b"", b"", b"same text\n", b"same text\n"]
    assert cursor.consume_line(b"unable to retrieve container logs") == b""


async def test_progress_bar_prints_one_line_for_each_worker():
    output = io.StringIO()
    display = RunDisplay(Console(file=output))
    for percent in range(101):
        for source in ("worker-0", "worker-1", "worker-2"):
            display.print_output(source, f"{percent}%\r")
    display.print_output("worker-0", "100% done")
    display.print_output("worker-1", "")
    display.flush_output()
    assert output.getvalue().splitlines() == ["worker-0 | 100% done", "worker-1 | 100%", "worker-2 | 100%"]


async def test_lines_of_one_loop_iteration_are_printed_literally_and_in_order():
    output = io.StringIO()
    display = RunDisplay(Console(file=output, width=20))
    for line in ("[bold]markup[/] " * 3, "\x1b[31mred\x1b[0m\x07", "", "last"):
        display.print_output("worker-0", line)
    await asyncio.sleep(0)
    expected_lines = ["[bold]markup[/] " * 3, "red", "", "last"]
    assert output.getvalue() == "".join(f"worker-0 | {line}\n" for line in expected_lines)


def test_terminal_shows_latest_progress_bar_in_live_area():
    console = Console(file=io.StringIO(), force_terminal=True, color_system=None)
    display = RunDisplay(console)
    for line in ("10%\r", "20%\r"):
        display.print_output("worker-0", line)
    console.print(display.live.get_renderable())
    assert console.file.getvalue().strip() == "worker-0 | 20%"
