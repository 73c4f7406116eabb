"""`ferryq top`: whether each priority is served as promised, live in the terminal."""

import time
from functools import partial
from typing import Annotated

import typer
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.padding import Padding
from rich.segment import Segment
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from ferryq import insight
from ferryq.cli.common import ExistingApp, JsonOption
from ferryq.cli.terminal import console, plain, print_json
from ferryq.errors import StorageError
from ferryq.insight import Overview, PriorityView, QueueView, Status
from ferryq.model.stats import STATES
from ferryq.monitoring import wording
from ferryq.monitoring.deadline import read_within

REFRESH_EVERY = 2.0
STALE_AFTER = 5.0
MOST_REASONS = 5
STYLES = {
    Status.NO_WORKER: "bold red",
    Status.FAILING: "bold red",
    Status.STUCK: "bold red",
    Status.LATE: "bold red",
    Status.PAUSED: "yellow",
    Status.ON_TARGET: "green",
    Status.NO_TARGET: "none",
    Status.IDLE: "dim",
}
# Each column, and the narrowest terminal that shows it.
COLUMNS = {
    "ready": 0,
    "delayed": 110,
    "running": 120,
    "dead": 0,
    "oldest": 0,
    "in/s": 0,
    "out/s": 0,
    "fail/s": 100,
    "p50": 130,
    "p95": 0,
    "p99": 140,
    "target": 0,
    "met": 90,
}


def top(
    app: ExistingApp,
    once: Annotated[bool, typer.Option("--once", help="Print one view, and exit.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Watch queues, targets and workers live."""
    screen = console()
    read = partial(read_within, app, partial(insight.overview, app))
    overview = read()
    if as_json:
        print_json(overview)
    elif not screen.is_terminal:
        screen.width = 1000
        screen.print(view(overview, screen.width))
    elif once:
        screen.print(view(overview, screen.width))
    else:
        watch = Watch(overview)
        # Rich draws from a thread of its own, so the figures age on screen while a read hangs.
        with Live(watch, console=screen, screen=True, refresh_per_second=1) as live:
            while True:
                live.refresh()
                time.sleep(REFRESH_EVERY)
                try:
                    watch.show(read())
                except StorageError as error:
                    watch.problem = plain(error)


class Watch:
    """The latest figures, which are dimmed and dated once they are stale."""

    def __init__(self, overview: Overview) -> None:
        self.show(overview)

    def show(self, overview: Overview) -> None:
        self._overview, self._read_at = overview, time.time()
        self.problem: str | None = None

    def __rich_console__(self, screen: Console, options: ConsoleOptions) -> RenderResult:
        age = time.time() - self._read_at
        if not self.problem and age < STALE_AFTER:
            yield view(self._overview, screen.width, most=screen.height)
            return
        read_at = time.strftime("%H:%M:%S", time.localtime(self._read_at))
        problem = self.problem or "waiting for an answer"
        yield Text(f"Stale: read at {read_at}, {wording.duration(age)} ago; {problem}", "bold red")
        figures = _tables(self._overview, screen.width, most=screen.height)
        yield from Segment.apply_style(
            Segment.strip_styles(screen.render(figures)), Style(dim=True)
        )


def view(overview: Overview, width: int, most: int | None = None) -> RenderableType:
    """`most` spares laying out queues that the screen has no room for."""
    if not overview.queues:
        return Text("There are no queues yet. Send a message with `ferryq send QUEUE`.")
    status, sentence = wording.verdict(overview)
    reasons = [Text(plain(line), "red") for line in wording.explanations(overview)]
    if most and (left_out := len(reasons[MOST_REASONS:])):
        reasons[MOST_REASONS:] = [Text(f"and {left_out:,} more; see `ferryq top --once`", "red")]
    return Group(Text(plain(sentence), STYLES[status]), *reasons, _tables(overview, width, most))


def _tables(overview: Overview, width: int, most: int | None) -> RenderableType:
    queues = wording.worst_first(overview.queues)[:most]
    totals = (
        f"{wording.counted(len(overview.queues), 'queue')}, "
        f"{wording.counted(len(overview.workers), 'worker')}; rates and waits cover the last minute"
    )
    tables = [_priorities(queues, width)]
    if batched := [queue for queue in queues if queue.commits or queue.rollbacks]:
        tables.append(_batches(batched))
    if overview.workers:
        tables.append(_workers(overview))
    spaced = (Padding(table, (1, 0, 0, 0), expand=False) for table in tables)
    return Group(Text(totals, "dim"), *spaced)


def _table(*columns: str | Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, collapse_padding=True, header_style="bold")


def _figure(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def _priorities(queues: list[QueueView], width: int) -> Table:
    shown = [name for name, least in COLUMNS.items() if width >= least]
    table = _table(Column("queue", overflow="fold"), Column("status", no_wrap=True))
    for name in shown:
        table.add_column(name, justify="right", no_wrap=True)
    for queue in queues:
        has_own_status = all(each.status is not queue.status for each in queue.priorities)
        status = Text(queue.status, STYLES[queue.status]) if has_own_status else None
        table.add_row(Text(plain(queue.name), "bold"), status)
        for each in queue.priorities:
            figures = _figures(each, queue.estimated)
            table.add_row(
                f"  {wording.priority(each.priority)}",
                Text(each.status, STYLES[each.status]),
                *(figures[name] for name in shown),
            )
    return table


def _figures(view: PriorityView, estimated: bool) -> dict[str, str]:
    return {
        **{state: wording.count(getattr(view, state), estimated) for state in STATES},
        "oldest": wording.duration(view.oldest_age),
        "in/s": wording.rate(view.arrival_rate),
        "out/s": wording.rate(view.handling_rate),
        "fail/s": wording.rate(view.retry_rate + view.dead_letter_rate),
        "p50": wording.duration(view.wait_p50),
        "p95": wording.duration(view.wait_p95),
        "p99": wording.duration(view.wait_p99),
        "target": wording.duration(view.target),
        "met": wording.share(view.attainment),
    }


def _batches(queues: list[QueueView]) -> Table:
    table = _table("batches", _figure("per commit"), _figure("rollbacks"), "mode", "closed by")
    for queue in queues:
        table.add_row(
            plain(queue.name),
            wording.rate(queue.messages_per_commit),
            wording.count(queue.rollbacks),
            Text("singles", "yellow") if queue.in_singles else "batching",
            ", ".join(f"{why} {share:.0%}" for why, share in wording.closings(queue)),
        )
    return table


def _workers(overview: Overview) -> Table:
    table = _table("worker", "pool", _figure("busy"), "queues")
    for worker in overview.workers:
        for pool in worker.pools:
            table.add_row(
                plain(f"{worker.host}:{worker.pid}"),
                plain(pool.name),
                f"{pool.busy}/{pool.size}",
                plain(wording.some(pool.queues)),
            )
    return table
