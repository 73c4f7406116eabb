"""Order processing: sessions, a transacted ledger, and mail from a plain handler.

Each order in orders.csv is one session, so its lines are booked together or not at all. Order 1003
has a bad line, and so leaves nothing in the ledger and gets no mail. Premium orders go first.

    python shop.py
"""

import csv
import os
import sqlite3
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import ferryq

app = ferryq.App(os.environ.get("FERRYQ_DATABASE", "shop.db"))
orders = app.queue("orders", priority_rules={"tier = 'premium'": "high"})
mail = app.queue("mail")


@dataclass
class Line:
    item: str
    quantity: int
    price: Decimal


@orders.transacted("line")
def book(message: ferryq.Message[Line], tx):
    line = message.body
    if line.quantity < 1:
        raise ferryq.Reject(f"the quantity of {line.item} is {line.quantity}")
    cents = int(line.quantity * line.price * 100)
    execute(tx, "insert into ledger values (?, ?, ?)", [message.session, line.item, cents])


@orders.transacted("checkout")
def check_out(message, tx):
    [cents] = execute(
        tx, "select sum(cents) from ledger where order_id = ?", [message.session]
    ).fetchone()
    # This send commits with the ledger, so an order that rolls back gets no mail.
    mail.send({"to": message.body, "text": f"Order {message.session} comes to {cents / 100:.2f}"})


@mail.handler()
def send_mail(message):
    """Mail cannot be rolled back, which is why it has a plain handler."""
    print(f"To {message.body['to']}: {message.body['text']}")


def execute(tx, sql, params):
    """This example runs on either database, and their drivers mark parameters differently."""
    return tx.execute(sql if isinstance(tx, sqlite3.Connection) else sql.replace("?", "%s"), params)


def send_orders(path):
    with path.open(newline="", encoding="utf-8") as file:
        for number, group in groupby(csv.DictReader(file), itemgetter("order")):
            lines = list(group)
            # The id makes a second run within the dedupe window send nothing.
            with orders.session(number, id=number, properties={"tier": lines[0]["tier"]}) as order:
                for line in lines:
                    order.send(line, kind="line")
                order.send(lines[0]["customer"], kind="checkout")


if __name__ == "__main__":
    with app.transaction() as tx:
        tx.execute("create table if not exists ledger (order_id text, item text, cents integer)")
    send_orders(Path(__file__).with_name("orders.csv"))
    print(app.drain())
    for number, reason in {it.session: it.reason for it in orders.dead_letters()}.items():
        print(f"Order {number} was refused: {reason}")
