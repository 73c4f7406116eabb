"""Measure Ferryq and its peers in one run, and print the ratios."""

import argparse
import itertools
import statistics
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

from benchmarks import report, servers, systems
from benchmarks.measure import measure
from benchmarks.scenarios import SCENARIOS


class Run(NamedTuple):
    system: type
    job: str
    database: str
    messages: int


def main():
    options = parse_options()
    rows = list(plan(options))
    if not rows:
        sys.exit("Nothing to measure: no available system runs that scenario on that database.")
    rates = measure_in_rounds([run for _, run in rows], options.rounds)
    results = [summarize(scenario, run, rates[run]) for scenario, run in rows if run in rates]
    report.show(results)
    if options.json:
        report.save(results, options.json)
    if len(results) < len(rows):
        sys.exit("Some runs failed, as shown above, and are left out.")


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=[scenario.name for scenario in SCENARIOS])
    add("--database", action="append", choices=servers.DATABASES)
    add("--system", action="append", choices=systems.NAMES, type=str.lower)
    add("--messages", type=positive, metavar="N", help="default: each scenario's own")
    add("--rounds", type=positive, metavar="N", default=3, help="default: 3")
    add("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    parser.epilog = "--only, --database and --system can be repeated."
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def plan(options):
    """Each row of the report: a scenario, and the run that gives its figure."""
    available = list(load_systems(options.system or systems.NAMES))
    scenarios = [each for each in SCENARIOS if not options.only or each.name in options.only]
    for database in options.database or servers.DATABASES:
        if reason := servers.why_unavailable(database):
            say(f"Skipping {database}: {reason}")
            continue
        for scenario, system in itertools.product(scenarios, available):
            if scenario.includes(system, database):
                messages = options.messages or min(scenario.messages, system.most_messages)
                yield scenario, Run(system, scenario.job_for(system), database, messages)


def load_systems(names):
    for name in names:
        try:
            system = systems.load(name)
        except ImportError as error:
            say(f"Skipping {name}: {error}")
            continue
        if reason := servers.why_unavailable(system.broker):
            say(f"Skipping {name}: {reason}")
        else:
            yield system


def measure_in_rounds(runs, rounds):
    """Systems take turns, so that a slow minute on the machine falls on all of them."""
    rates = {run: [] for run in runs}
    for number in range(1, rounds + 1):
        for run in list(rates):
            label = f"round {number}: {run.database} {run.job}, {run.system.name}"
            try:
                rates[run].append(measure(*run))
                say(f"{label}: {rates[run][-1]:,.0f}/s")
            except Exception:
                say(f"{label} failed:\n{traceback.format_exc()}")
                del rates[run]
    return rates


def summarize(scenario, run, rates):
    return {
        "database": run.database,
        "scenario": scenario.name,
        "system": run.system.name,
        "version": run.system.version(),
        "guarantee": run.system.guarantee_for(run.job),
        "messages": run.messages,
        "median": round(statistics.median(rates)),
        "rounds": [round(rate) for rate in rates],
    }


def say(line):
    print(line, file=sys.stderr)


if __name__ == "__main__":
    main()
