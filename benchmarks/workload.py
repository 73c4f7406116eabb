"""The orders that every system is sent, and the ledger that its handler writes."""

from tests.support import databases

LOW, NORMAL, HIGH = -10, 0, 10
INSERT = "insert into ledger values (?, ?, ?)"


class WrongResult(Exception):
    """A run left the wrong rows behind, so its time means nothing."""


def make_orders(count):
    """Bodies of about 120 bytes as JSON."""
    return [
        {
            "id": number,
            "account": number % 1000,
            "cents": 100 + number * 37 % 9900,
            "note": f"order {number:08} from the web shop, to be delivered to the front door",
        }
        for number in range(count)
    ]


def in_chunks(items, size):
    return (items[start : start + size] for start in range(0, len(items), size))


def priority_of(order):
    return (LOW, NORMAL, HIGH)[order["id"] % 3]


def row_of(order):
    return order["id"], order["account"], order["cents"]


def insert_statement(database):
    return databases.with_placeholders(database, INSERT)


def create_ledger(database):
    # No key: a doubled write must show in the check, not fail in the handler.
    databases.execute(database, "create table ledger (id bigint, account integer, cents integer)")


def check_ledger(database, orders):
    rows = databases.execute(database, "select id, account, cents from ledger order by id")
    if rows != [row_of(order) for order in orders]:
        raise WrongResult(f"the ledger's {len(rows):,} rows are not the {len(orders):,} orders")
