"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import sys
import time
from collections.abc import Iterator

from shardflow.cli.output import show
from shardflow.text import format_size
from shardflow.transfer.progress import Listener, listener

_LINE_EVERY_S = 10.0


@contextlib.contextmanager
def showing_progress(verb: str) -> Iterator[None]:
    with (_bar if sys.stderr.isatty() else _lines)(verb) as update:
        token = listener.set(update)
        try:
            yield
        except KeyboardInterrupt:
            show("Stopped. Run the same command again to go on from here.", sys.stderr)
            raise
        finally:
            listener.reset(token)


@contextlib.contextmanager
def _bar(verb: str) -> Iterator[Listener]:
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    bar = progress.Progress(verb, *columns, progress.TimeRemainingColumn(), console=Console(stderr=True))

    def update(done: int, total: int) -> None:
        if not bar.task_ids:  # It appears when data starts to move, below any warnings.
            bar.add_task(verb, total=total, completed=done)
            bar.start()
        elif done < bar.tasks[0].completed or total != bar.tasks[0].total:  # A sweep's next conversion.
            bar.reset(bar.task_ids[0], total=total, completed=done)
        bar.update(bar.task_ids[0], completed=done)

    try:
        yield update
    finally:
        if bar.task_ids:
            bar.stop()


@contextlib.contextmanager
def _lines(verb: str) -> Iterator[Listener]:
    first: tuple[float, int] | None = None
    printed, last = 0.0, 0

    def update(done: int, total: int) -> None:
        nonlocal first, printed, last
        now = time.monotonic()
        before, last = last, done
        if first is None or done < before:
            first, printed = (now, done), now
        elif now - printed >= _LINE_EVERY_S and done > first[1]:
            printed, rate = now, (done - first[1]) / (now - first[0])
            left = datetime.timedelta(seconds=round((total - done) / rate))
            show(
                f"{verb}: {format_size(done)} of {format_size(total)}, {format_size(rate)}/s, {left} left",
                sys.stderr,
            )

    yield update
