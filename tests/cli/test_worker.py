import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from textwrap import dedent
from urllib.request import urlopen

import psutil
import pytest

import ferryq
from ferryq.cli.logs import LogFormat
from ferryq.cli.processes.recipe import Recipe
from ferryq.model.settings import WORKER, checked
from tests.support.servers import free_port
from tests.support.waiting import wait_until

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)

SHOP = """
    import os, time
    from pathlib import Path
    import ferryq

    app = ferryq.App()
    orders = app.queue("orders", attempts=1, lease=1)
    jobs = app.queue("jobs", lease=1)

    @orders.transacted()
    def record(message, tx):
        if message.body == "crash" and not Path("crashed").exists():
            Path("crashed").touch()
            os._exit(0)
        tx.execute(f"insert into ledger values ({0 if message.body == 'crash' else message.body})")

    @jobs.handler()
    def wait_for_the_gate(message):
        Path(f"running-{os.getpid()}").touch()
        while not Path("gate").exists():
            time.sleep(0.01)
"""


@pytest.fixture
def shop(command, sql):
    command.write("shop.py", SHOP)
    sql("create table ledger (number integer)")
    return command


def running(shop):
    """The processes in which a job has started."""
    return {int(path.name.partition("-")[2]) for path in shop.directory.glob("running-*")}


def children(process):
    return psutil.Process(process.pid).children()


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_drain_reports_and_fails_only_if_it_made_dead_letters(shop, app, sql):
    app.queue("orders").send_many([1, "nonsense"])
    result = shop.run("worker", "shop:app", "--drain", "--log-format", "json")
    assert (result.returncode, result.stdout) == (1, "1 handled, 1 failed, 1 dead, 1 commit\n")
    entries = [json.loads(line) for line in result.stderr.splitlines()]
    assert [entry["level"] for entry in entries] == ["ERROR", "ERROR"]
    assert not any("nonsense" in entry["message"] for entry in entries)

    app.queue("orders").send(2)
    assert shop("worker", "shop:app", "--drain") == "1 handled, 0 failed, 1 commit\n"
    assert sorted(sql("select * from ledger")) == [(1,), (2,)]


@sqlite_only
def test_a_database_in_code_cannot_be_overridden(shop, database):
    shop.write("fixed.py", SHOP.replace("App()", "App('fixed.db')"))
    assert "always wins" in shop.error("worker", "fixed:app", "--drain", "--database", database)
    shop("worker", "fixed:app", "--drain", "--database", "./fixed.db")


@sqlite_only
def test_a_flag_beats_the_file_which_beats_the_code(shop, database):
    shop.write("ferryq.toml", "[worker]\ngrace = 3\n[pools.fast]\nconcurrency = 5")
    app = ferryq.App(database, config=shop.directory / "ferryq.toml")
    for name in ("orders", "mail"):
        app.queue(name).handler()(print)
    app.pool("fast", queues=["orders"], concurrency=2)

    def planned(pools, **flags):
        flags = checked(flags, WORKER)
        plan = Recipe("shop:app", None, None, None, pools, flags, False, LogFormat.TEXT).plan(app)
        return {pool.name: pool.concurrency for pool in plan.pools}, plan.grace

    assert planned(None) == ({"fast": (5, 5), "default": (16, 16)}, 3)
    assert planned(None, concurrency="7", grace="1m") == ({"fast": (5, 5), "default": (7, 7)}, 60)
    assert planned(["fast"], concurrency="0:9") == ({"fast": (0, 9)}, 3)


@sqlite_only
def test_metrics_are_served(shop, app):
    app.queue("jobs").send(1)
    port = free_port()
    shop.start("worker", "shop:app", "--metrics-port", port)
    wait_until(lambda: running(shop))
    with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        assert b'queue="jobs"' in response.read()


@pytest.mark.parametrize("processes", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_ctrl_c_lets_a_running_handler_finish(shop, app, processes):
    jobs = app.queue("jobs")
    jobs.send(1)
    worker = shop.start("worker", "shop:app", "--grace", "60", *processes)
    wait_until(lambda: running(shop))
    os.killpg(worker.pid, signal.SIGINT)
    assert any("running handlers have" in line for line in worker.stderr)
    shop.write("gate", "")
    assert worker.wait(30) == 0
    log = worker.stderr.read()
    assert "stopped: 1 handled" in log
    assert "Traceback" not in log
    assert not jobs.stats().by_priority


@sqlite_only
def test_a_second_signal_ends_the_grace_period_of_every_process(shop, app):
    jobs = app.queue("jobs")
    jobs.send(1)
    supervisor = shop.start("worker", "shop:app", "--grace", "100", "--processes", "1")
    wait_until(lambda: running(shop))
    supervisor.send_signal(signal.SIGTERM)
    supervisor.send_signal(signal.SIGINT)
    assert supervisor.wait(30) == 0
    assert [(letter.state, letter.attempt) for letter in jobs.peek()] == [("ready", 0)]


def test_a_dead_process_is_replaced_and_a_killed_supervisor_leaves_no_orphan(shop, app):
    app.queue("jobs").send(1)
    supervisor = shop.start("worker", "shop:app", "--processes", "1", "--grace", "0")
    [first] = wait_until(lambda: running(shop))
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: running(shop) - {first})

    family = psutil.Process(supervisor.pid).children(recursive=True)
    assert family
    supervisor.kill()
    wait_until(lambda: not any(alive(process.pid) for process in family))
    assert app.queue("jobs").stats().ready == 1


def test_a_drain_in_processes_outlasts_a_crash(shop, app, sql):
    app.queue("orders").send_many([*range(1, 300), "crash", *range(300, 600)])
    report = shop.json("worker", "shop:app", "--drain", "--processes", "2")
    assert (shop.directory / "crashed").exists()
    assert sorted(sql("select * from ledger")) == [(number,) for number in range(600)]
    assert (report["failed"], report["dead"]) == (0, 0)


@sqlite_only
def test_a_process_that_cannot_start_ends_the_supervisor(shop):
    shop.write("once.py", "open('imported', 'x')\nfrom shop import app")
    line = shop.error("worker", "once:app", "--drain", "--processes", "2")
    assert "a worker process cannot run" in line
    assert "once.py, line 1: FileExistsError" in line


def test_processes_follow_the_backlog_up_to_the_most_and_down_to_zero(shop, app):
    shop.write(
        "supervise.py",
        """
        from ferryq.cli.processes.recipe import Recipe
        from ferryq.cli.processes.scaling import ProcessCount
        from ferryq.cli.processes.supervisor import Supervisor
        from ferryq.model.settings import Bounds

        if __name__ == "__main__":
            flags = {"concurrency": Bounds(1, 1)}
            recipe = Recipe("shop:app", None, None, None, None, flags, False, None)
            app = recipe.app()
            count = ProcessCount(recipe.plan(app), app.store, Bounds(0, 2), quiet=1)
            Supervisor(recipe, count).run()
        """,
    )
    jobs = app.queue("jobs")
    jobs.send_many(range(50))
    supervisor = shop.start(program=["supervise.py"])
    wait_until(lambda: len(running(shop)) == 2)
    shop.write("gate", "")
    wait_until(lambda: not children(supervisor))
    assert len(running(shop)) == 2
    assert not jobs.stats().by_priority

    jobs.send("wakes one", delay=0.2)
    wait_until(lambda: len(running(shop)) == 3)

    wait_until(lambda: not children(supervisor))
    jobs.schedule("wakes another", 0.2, None)
    wait_until(lambda: len(running(shop)) >= 4)


STUCK = """
    import asyncio, subprocess, time
    from pathlib import Path
    import ferryq

    app = ferryq.App()

    @app.queue("jobs", attempts=1).handler(timeout=1)
    async def wait_in_a_thread(message):
        await asyncio.to_thread(time.sleep, 600)

    @app.queue("tools").handler()
    def run_a_tool(message):
        tool = subprocess.Popen(["sleep", "600"])
        Path(f"running-{tool.pid}").touch()
        tool.wait()
"""


@sqlite_only
@pytest.mark.parametrize("processes", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_a_thread_that_a_handler_left_does_not_keep_the_process(command, app, processes):
    command.write("stuck.py", STUCK)
    app.queue("jobs").send(1)
    result = command.run("worker", "stuck:app", "--drain", *processes)
    assert (result.returncode, result.stdout) == (1, "0 handled, 1 failed, 1 dead, 0 commits\n")


@sqlite_only
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_what_a_handler_started_ends_with_its_supervisor(command, app, number):
    command.write("stuck.py", STUCK)
    app.queue("tools").send(1)
    supervisor = command.start("worker", "stuck:app", "--processes", "1", "--grace", "0")
    [tool] = wait_until(lambda: running(command))
    supervisor.send_signal(number)
    wait_until(lambda: not alive(tool))


@pytest.mark.parametrize("processes", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_a_relative_database_stays_put_when_the_app_changes_directory(cli, processes):
    (cli.directory / "data").mkdir()
    cli.write("moving.py", f"import os\nos.chdir('data')\n{dedent(SHOP)}")
    cli.write("data/gate", "")
    cli("send", "jobs", "-d", "shop.db", input="{}")
    assert cli.json("worker", "moving:app", "--drain", "-d", "shop.db", *processes)["handled"] == 1


@sqlite_only
def test_a_dead_letter_made_just_before_a_crash_fails_the_drain(command, app):
    command.write(
        "dying.py",
        """
        import os
        from pathlib import Path
        import ferryq

        app = ferryq.App()
        jobs = app.queue("jobs", lease=1)

        @jobs.handler()
        def handle(message):
            if message.body == "bad":
                raise ferryq.Reject("bad")
            if not Path("crashed").exists():
                Path("crashed").touch()
                while not jobs.dead_letters():
                    pass
                os._exit(1)
        """,
    )
    app.queue("jobs").send_many(["bad", "crash"])
    result = command.run("worker", "dying:app", "--drain", "--processes", "1", "--json")
    assert (result.returncode, json.loads(result.stdout)["dead"]) == (1, 1)


@sqlite_only
def test_ctrl_c_is_quiet_while_processes_start(shop):
    supervisor = shop.start("worker", "shop:app", "--processes", "1")
    assert any("started worker process" in line for line in supervisor.stderr)
    os.killpg(supervisor.pid, signal.SIGINT)
    assert "Traceback" not in supervisor.stderr.read()
    assert supervisor.wait() == 0


ORPHANS = """
    import multiprocessing, subprocess, time
    from pathlib import Path
    import ferryq, psutil

    multiprocessing.set_start_method("forkserver")
    app = ferryq.App()

    @app.queue("jobs").handler()
    def handle(message):
        tool = subprocess.Popen("true & echo $!; exit 7", shell=True, stdout=subprocess.PIPE)
        orphan = int(tool.stdout.read())
        while psutil.pid_exists(orphan):
            time.sleep(0.01)
        Path(f"running-{tool.wait()}").touch()
"""
AS_PID_1 = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]


@sqlite_only
@pytest.mark.parametrize("processes", [[], ["--processes", "1"]], ids=["alone", "supervised"])
def test_as_pid_1_a_worker_reaps_only_orphans_and_stops_on_sigterm(command, app, processes):
    if sys.platform != "linux" or subprocess.call([*AS_PID_1, "true"]):
        pytest.skip("needs the right to make a PID namespace")
    command.write("orphans.py", ORPHANS)
    app.queue("jobs").send(1)
    container = command.start("worker", "orphans:app", *processes, under=AS_PID_1)
    assert wait_until(lambda: running(command)) == {7}
    [init] = children(container)
    init.terminate()
    assert "stopped: 1 handled" in container.communicate(timeout=30)[1]
    assert container.returncode == 0
