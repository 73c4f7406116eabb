"""`ferryq worker`: run an app's handlers, in one supervised process or in several."""

import logging
from time import monotonic
from typing import Annotated

import typer

from ferryq.app import App
from ferryq.cli import logs
from ferryq.cli.common import (
    AppArgument,
    BrokerOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
)
from ferryq.cli.logs import LogFormat, LogLevel
from ferryq.cli.processes import init
from ferryq.cli.processes.recipe import Recipe
from ferryq.cli.processes.reloading import watch_sources
from ferryq.cli.processes.scaling import ProcessCount
from ferryq.cli.processes.supervisor import Supervisor
from ferryq.cli.terminal import print_json, say
from ferryq.errors import ConfigError, FerryqError
from ferryq.model import settings
from ferryq.model.causes import DeadFilter
from ferryq.monitoring.wording import counted
from ferryq.worker.meter import Report
from ferryq.worker.worker import Worker

log = logging.getLogger("ferryq")


def worker(
    target: AppArgument,
    drain: Annotated[
        bool,
        typer.Option("--drain", help="Stop once nothing is ready; fail if dead letters were made."),
    ] = False,
    concurrency: Annotated[
        str | None,
        typer.Option(
            metavar="N|MIN:MAX",
            help="Slots per process, in the default pool or in each pool named by --pool.",
        ),
    ] = None,
    processes: Annotated[
        str | None,
        typer.Option(metavar="N|MIN:MAX", help="Run several processes, for CPU-bound work."),
    ] = None,
    pools: Annotated[
        list[str] | None,
        typer.Option("--pool", metavar="NAME", help="Run only this pool. Repeatable."),
    ] = None,
    grace: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long handlers get to finish on stopping (8s)."),
    ] = None,
    max_messages: Annotated[
        int | None, typer.Option(metavar="N", help="Replace a process after so many messages.")
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Replace a process that grows past this, as in 500MB."),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when the code changes, for development.")
    ] = False,
    no_supervisor: Annotated[
        bool,
        typer.Option("--no-supervisor", help="Run handlers in this process, as profilers need."),
    ] = False,
    log_format: Annotated[
        LogFormat | None, typer.Option(help="Replaces any logging setup of the app's own.")
    ] = None,
    log_level: Annotated[
        LogLevel | None,
        typer.Option(case_sensitive=False, help="Of Ferryq's own lines; debug shows each success."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="N", help="Serve /metrics, /backlog and /healthz."),
    ] = None,
    metrics_host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Where to serve them (127.0.0.1), with no login."),
    ] = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    broker: BrokerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run an app's handlers until SIGTERM or Ctrl-C.

    On either it commits what is done and hands back the rest. A process in which a handler hangs
    is replaced. A flag beats ferryq.toml, which beats the code.
    """
    written = {"concurrency": concurrency, "processes": processes, "grace": grace}
    limits = {"max_messages": max_messages, "max_memory": max_memory}
    flags = settings.checked(written | limits, settings.WORKER)
    if reload and drain:
        raise ConfigError("--reload keeps a worker running, so it cannot go with --drain")
    init.obey_sigterm()
    recipe = Recipe(
        target,
        database,
        config,
        broker,
        pools or None,
        flags,
        drain,
        log_format,
        log_level,
        as_json=as_json,
    )
    app = recipe.app() if processes or metrics_port or no_supervisor else None
    if not app:
        logs.configure(log_format, log_level)
    elif metrics_port:
        from ferryq.integrations.prometheus import serve

        serve(app, metrics_port, host=metrics_host or "127.0.0.1")
    if app and no_supervisor:
        report, signalled = _run_here(recipe, app, reload=reload)
    else:
        report, signalled = _run_supervised(recipe, app, reload=reload)

    if as_json:
        print_json(report)
    elif drain:
        say(report)
    if drain and signalled:
        raise typer.Exit(128 + signalled)
    if drain and report.dead:
        problem = f"made {counted(report.dead, 'dead letter')}; see `ferryq dead list QUEUE`"
        if log_format is not LogFormat.JSON:
            raise FerryqError(problem)
        log.error(problem)
        raise typer.Exit(1)


def _run_here(recipe: Recipe, app: App, *, reload: bool) -> tuple[Report, int | None]:
    """Run the worker in this process. Give its report, and the signal that stopped it."""
    plan, given = recipe.plan(app), recipe.settings(app)
    if reload or given.processes or given.max_messages or given.max_memory:
        raise ConfigError(
            "--reload, processes, max_messages and max_memory need the supervisor; "
            "leave them out, or drop --no-supervisor"
        )
    app.store.declarations()  # A wrong location then fails here, and at once.
    recipe.announce(app, plan)
    runner = Worker(plan, app.store)
    recipe.log_end(runner.run())
    return runner.report, runner.signalled


def _run_supervised(recipe: Recipe, app: App | None, *, reload: bool) -> tuple[Report, int | None]:
    """Do the same in child processes. `app` is given if this process has had to import it."""
    started_at, count = monotonic(), _process_count(recipe, app) if app else None
    edits = watch_sources(recipe.directory, recipe.config) if reload else None
    supervisor = Supervisor(recipe, count, edits)
    report = supervisor.run()
    if supervisor.wants_processes:
        return _run_supervised(recipe, recipe.app(), reload=reload)
    if supervisor.crash_status:
        raise typer.Exit(supervisor.crash_status)
    if recipe.drain and supervisor.crashed:
        stored = _dead_within(monotonic() - started_at, recipe, app or recipe.app())
        report.dead = max(report.dead, stored)
    if count:  # A sole process does so itself, through the app's own logging.
        recipe.log_end(report)
    return report, supervisor.signalled


def _process_count(recipe: Recipe, app: App) -> ProcessCount | None:
    plan = recipe.plan(app)
    app.store.declarations()  # A wrong location then fails here, and only once.
    if not (bounds := recipe.settings(app).processes):
        return None
    recipe.announce(app, plan)
    return ProcessCount(plan, app.store, bounds)


def _dead_within(seconds: float, recipe: Recipe, app: App) -> int:
    """Count new dead letters in the database, as a process that died may have reported too few."""
    lately = DeadFilter(since=app.store.database.now() - seconds)
    queues = map(app.store.queue, recipe.plan(app).queues)
    return sum(queue.dead_letters.summary(lately, 1).messages for queue in queues)
