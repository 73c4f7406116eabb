"""The sample Functions app, on the stand-in for Service Bus. The test plays the host's part."""

import runpy
from contextlib import closing
from pathlib import Path

import pytest
from azure.functions.timer import TimerRequest

from ferryq.integrations.azure_functions import handle
from tests.brokers.helpers import wait_for_its_relay
from tests.support import databases
from tests.support.functions_host import as_list, as_one, message, redelivered

EXAMPLE = Path(__file__).parents[2] / "examples/azure_functions/function_app.py"


@pytest.fixture
def example(servicebus, postgres_url, monkeypatch):
    monkeypatch.setenv("FERRYQ_DATABASE", postgres_url)
    monkeypatch.setenv("ServiceBusConnection", servicebus.connection_string)
    example = runpy.run_path(EXAMPLE, run_name="__main__")
    with closing(example["app"]):
        yield example


def test_the_priority_queue_sample_as_a_functions_app(example, servicebus, postgres_url):
    functions = {it.get_function_name(): it for it in example["functions"].get_functions()}
    example["app"].around_send(wait_for_its_relay)
    functions["send_round"].get_user_function()(TimerRequest(past_due=False))
    for name in ("consume_high", "consume_low"):
        trigger = functions[name].get_trigger().get_dict_repr()
        waiting = servicebus.peek(f"{trigger['topicName']}/{trigger['subscriptionName']}")
        sent = [message(n, body, ApplicationProperties=it) for n, (it, body) in enumerate(waiting)]
        for delivered in (sent, redelivered(sent)):
            functions[name].get_user_function()(as_list(delivered))
    functions["retry"].get_user_function()(TimerRequest(past_due=False))
    counts = "select subscription, left(body, 3), count(*) from handled group by 1, 2 order by 1"
    assert databases.execute(postgres_url, counts) == [
        ("messages/highPriority", "Hig", 10),
        ("messages/lowPriority", "Low", 10),
    ]


def test_what_a_handler_sends_is_on_the_broker_when_the_invocation_ends(example, servicebus):
    orders = example["app"].queue("orders")

    @orders.transacted()
    def announce(message, tx):
        example["topic"].send(message.body, properties={"Priority": "High"}, tx=tx)

    handle(orders, as_one(message(1, "tea")))
    assert [body for _, body in servicebus.peek("messages/highPriority")] == [b'"tea"']
