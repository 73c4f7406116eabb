"""A web service with its worker and dashboard in one process.

DASHBOARD_TOKEN=... uvicorn main:api
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI
from pydantic import BaseModel

import ferryq
import ferryq.dashboard

app = ferryq.App("shop.db")
orders = app.queue("orders")


class Order(BaseModel):
    item: str
    express: bool = False


@orders.transacted()
def record(message: ferryq.Message[Order], tx):
    tx.execute("insert into sales values (?)", [message.body.item])


@asynccontextmanager
async def lifespan(_):
    with app.transaction() as tx:
        tx.execute("create table if not exists sales (item text)")
    async with app.worker():
        yield


api = FastAPI(lifespan=lifespan)
token = ferryq.dashboard.Token(os.environ["DASHBOARD_TOKEN"])
api.mount("/queues", ferryq.dashboard.create(app, auth=token))


@api.post("/orders", status_code=202)
async def place(order: Order):
    return {"id": await orders.asend(order, priority="high" if order.express else "normal")}
