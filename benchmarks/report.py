"""Results as tables and as a file: each rate with its guarantee, and Ferryq's ratios."""

import json
import os
import platform
import sqlite3

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.scenarios import SCENARIOS

DATABASE_TITLES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}

console = Console(width=140)


def groups(results):
    """Each measured database and scenario, with its results by system."""
    for database in DATABASE_TITLES:
        for scenario in SCENARIOS:
            by_system = {
                result["system"]: result
                for result in results
                if (result["database"], result["scenario"]) == (database, scenario.name)
            }
            if by_system:
                yield database, scenario, by_system


def show(results):
    for table in rates_table(results), targets_table(results):
        if table.row_count:
            console.print(table)


def save(results, path):
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "sqlite": sqlite3.sqlite_version,
    }
    path.write_text(json.dumps({"machine": machine, "results": results}, indent=2) + "\n")


def rates_table(results):
    numbers = right("Messages", "Median /s", "Range")
    table = Table("Database", "Scenario", "System", *numbers, "Guarantee", box=box.MARKDOWN)
    for database, scenario, by_system in groups(results):
        for name, result in by_system.items():
            table.add_row(
                DATABASE_TITLES[database],
                scenario.title,
                name,
                f"{result['messages']:,}",
                f"{result['median']:,}",
                f"{min(result['rounds']):,}-{max(result['rounds']):,}",
                result["guarantee"],
            )
    return table


def targets_table(results):
    table = Table("Database", "Scenario", "Peer", *right("Ratio", "Target"), "", box=box.MARKDOWN)
    for database, scenario, by_system in groups(results):
        target = scenario.targets[database]
        peers = set(filter(None, [target.peer, target.or_faster]))
        if {"Ferryq", *peers} <= by_system.keys():
            peer = max(peers, key=lambda name: by_system[name]["median"])
            ratio = by_system["Ferryq"]["median"] / by_system[peer]["median"]
            table.add_row(
                DATABASE_TITLES[database],
                scenario.title,
                peer,
                f"{ratio:.2f}x",
                f"{target.ratio}x",
                "met" if ratio >= target.ratio else "missed",
            )
    return table


def right(*headings):
    return [Column(heading, justify="right") for heading in headings]
