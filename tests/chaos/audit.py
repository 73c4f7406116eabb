"""Compares what senders were told with what the ledger's own tables hold."""

from collections import Counter
from dataclasses import dataclass

from tests.chaos.ledger import GROUP, Status, must_fail
from tests.support import databases


@dataclass(frozen=True)
class Audit:
    accepted: int
    in_doubt: int
    applied: int
    dead: int
    findings: dict[str, list]
    """For each kind of fault that was found, the transfers or accounts that show it."""


def audit(settings, statuses, dead_transfers, dead_receipts):
    def rows(query):
        return databases.execute(settings.database, query)

    def tally(table, column="number"):
        return Counter(number for (number,) in rows(f"select {column} from {table}"))

    entries, joined = tally("entries"), tally("joined_groups", "first")
    dead = Counter(letter.body[0] for letter in dead_transfers)
    outcomes = entries + dead
    receipts = tally("receipts") + Counter(letter.body for letter in dead_receipts)
    accepted = [number for number, status in enumerate(statuses) if status == Status.ACCEPTED]

    balances = Counter()
    for number in entries:
        source, target, amount = settings.transfer(number)
        balances[source] -= amount
        balances[target] += amount

    def is_torn(first):
        style = settings.style(first // GROUP)
        present = {number in outcomes for number in range(first, first + GROUP)}
        if style == "joined":
            present.add(first in joined)
        return style != "singly" and len(present) > 1

    findings = {
        "lost": [number for number in accepted if number not in outcomes],
        "doubled": [number for number, times in outcomes.items() if times > 1],
        "never sent": [number for number in outcomes if statuses[number] == Status.UNSENT],
        "sent in part": list(filter(is_torn, range(0, len(statuses), GROUP))),
        "kept although it failed": list(filter(must_fail, entries)),
        "receipt lost": list(entries - receipts),
        "receipt doubled or undeserved": list(receipts - entries),
        "dead without a reason": [
            letter.id for letter in (*dead_transfers, *dead_receipts) if not letter.reason
        ],
        "wrong balance": [
            account
            for account, balance in rows("select id, balance from accounts")
            if balance != balances[account]
        ],
    }
    return Audit(
        accepted=len(accepted),
        in_doubt=statuses.count(Status.IN_DOUBT),
        applied=len(entries),
        dead=len(dead),
        findings={fault: cases for fault, cases in findings.items() if cases},
    )
