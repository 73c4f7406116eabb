"""Draw the README's chart from the file that `python -m benchmarks --json FILE` wrote."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import plotting, report

FERRYQ_LABELS = {"ledger_many": "Ferryq, transacted_many", "ledger": "Ferryq, transacted"}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--output", type=Path, default=plotting.IMAGES / "throughput.svg")
    options = parser.parse_args()
    by_database = ledger_rates(json.loads(options.results.read_text())["results"])
    if not by_database:
        sys.exit(f"{options.results} has no ledger scenario: run with `--only ledger`.")
    plotting.save(draw(by_database), options.output)


def ledger_rates(results):
    by_database = {}
    for result in results:
        if result["scenario"] in FERRYQ_LABELS:
            ours = result["system"] == "Ferryq"
            label = FERRYQ_LABELS[result["scenario"]] if ours else result["system"]
            by_database.setdefault(result["database"], {})[label] = result["median"]
    return by_database


def draw(by_database):
    most_bars = max(map(len, by_database.values()))
    figure, panels = plotting.panels(len(by_database), 1 + 0.35 * most_bars, sharex=True)
    for panel, (database, rates) in zip(panels, by_database.items(), strict=True):
        labels = sorted(rates, key=rates.get, reverse=True)
        colours = [plotting.BLUE if "Ferryq" in label else plotting.GREY for label in labels]
        bars = panel.barh(labels, [rates[label] for label in labels], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=4)
        panel.set(title=report.DATABASE_TITLES[database], xticks=[], ylim=(most_bars - 0.4, -0.6))
        panel.margins(x=0.25)
        panel.spines["bottom"].set_visible(False)
        panel.tick_params(left=False)
    figure.supxlabel("Messages a second, each inserting one row, at full durability", fontsize=10)
    return figure


if __name__ == "__main__":
    main()
