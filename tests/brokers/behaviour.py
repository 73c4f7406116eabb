"""What the behavioural suite needs to run again with a broker carrying the messages.

A module that imports all of this, and defines `broker_kind` and `waiting_on_broker`, runs it. A
test is skipped only if it is marked as needing something that the broker is listed as lacking, or
if it meets a difference that is listed here. Any other refusal fails the test.
"""

import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import ferryq
from ferryq.brokers import packing
from ferryq.brokers.declared import is_carried, own_layout
from ferryq.brokers.errors import NotProvisioned
from ferryq.brokers.layout import DEFAULT_LEVELS, QueueLayout
from ferryq.brokers.relay import Relay
from ferryq.model.letters import letters
from ferryq.model.rows import Stored
from ferryq.model.states import State
from ferryq.storage import browsing
from tests.behaviour import conftest as suite
from tests.brokers.helpers import LACKS, PatientApp, Recollected

globals().update({name: it for name, it in vars(suite).items() if not name.startswith("_")})
pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection:DeprecationWarning")

# These are about a handler's SQL and the database's load, whatever brings the messages.
LEFT_OUT = ("test_guards.py", "test_footprint.py")
# These messages stay in the database. A test in test_apps.py shows that they do, and are run.
LEFT_OUT += ("test_groups.py", "test_debounce.py")
files = Path(suite.__file__).parent.glob("test_*.py")
suites = Recollected(sorted(file for file in files if file.name not in LEFT_OUT))

# The differences that docs/brokers.md states, and a part of the id of each test that meets one.
DIFFERENCES = {
    "an id is remembered only for its window": [
        "test_an_id_that_is_still_in_the_queue",
        "test_racing_senders_store_each_id_once[0]",
        "test_an_id_inside_a_waiting_session_is_taken[3600]",
    ],
    "a session is counted as one message": [
        "test_a_session_becomes_visible_all_at_once",
        "test_a_session_with_a_repeated_id_is_dropped_whole",
    ],
    "a list holds only what has been delivered so far": [
        "test_lists_are_full_of_one_kind",
        "test_a_rate_does_not_cut_a_list_short",
        "test_a_rate_paces_evenly_unless_a_batch_was_asked_for",
    ],
    "a retry goes ahead of the broker's messages": ["test_rule_3_an_abort_rolls_back_all"],
    "`running` is counted a moment late": ["test_a_running_worker_follows_pause_and_resume"],
    "a direct send does not wait for SQLite's write lock": [
        "test_a_send_without_tx_that_its_handler_waits_for",
        "test_an_unrelated_thread_just_waits",
        "test_the_timeout_names_a_deadlock",
    ],
    "receipts precede a handler's writes": ["test_no_write_commits_by_itself_after_begin"],
    "each of its 30 workers would take long to stop": ["acknowledges_no_half_of_a_session"],
    "`order_key` is refused": ["test_a_text_factory_does_not_confuse_a_send"],
    "a name cannot pass between a queue and a topic": [
        "test_what_was_sent_before_a_topic_existed_can_be_routed[None]",
        "test_a_topic_made_by_mistake",
    ],
}


@pytest.fixture
def database(request):
    """PostgreSQL, unless the test is about SQLite."""
    on_sqlite = getattr(request, "param", None) == "sqlite"
    return request.getfixturevalue("sqlite_path" if on_sqlite else "postgres_url")


@pytest.fixture(autouse=True)
def supported(request, broker_kind):
    needs = {feature for mark in request.node.iter_markers("needs") for feature in mark.args}
    if lacking := needs & LACKS[broker_kind]:
        pytest.skip(f"{broker_kind} lacks {', '.join(sorted(lacking))}")
    for difference, names in DIFFERENCES.items():
        if any(name in request.node.name for name in names):
            pytest.skip(f"with a broker, {difference}")


@pytest.fixture(autouse=True)
def provisioned(supported, request, broker, broker_setting, monkeypatch):
    """Every process in the test uses the broker. This provisions a queue for them, once."""
    layouts, one_at_a_time = {}, threading.Lock()

    def provision(name, levels=None):
        with one_at_a_time, suppress(ferryq.ConfigError):  # That is for the test itself to meet.
            if levels or name not in layouts:
                broker.provision([layout := QueueLayout(name, levels or DEFAULT_LEVELS)])
                layouts[name] = layout

    monkeypatch.setenv("FERRYQ_BROKER", broker_setting)
    if "spawn" in request.fixturenames:
        provision("orders")
    yield provision
    for layout in layouts.values():
        with suppress(ferryq.ConfigError):  # It has become a topic.
            broker.delete(layout)


@pytest.fixture
def make_app(provisioned, broker, waiting_on_broker):
    class Peeking:
        def peek(self, limit=20, *, state="ready"):
            if state != "ready":
                return super().peek(limit, state=state)
            return ready_letters(self, waiting_on_broker)[:limit]

    class Queue(Peeking, ferryq.Queue):
        pass

    class Topic(Peeking, ferryq.Topic):
        def subscription(self, *arguments, **options):
            subscription = super().subscription(*arguments, **options)
            self.app.store.carrier.provision([self.name])
            return subscription

    class App(PatientApp):
        def queue(self, name, **options):
            super().queue(name, **options)
            if is_carried(name) and "/" not in name:
                provisioned(name, options.get("levels"))
            return Queue(self, name)

        def topic(self, name, **options):
            super().topic(name, **options)
            with suppress(ferryq.ConfigError):  # A sender may have taken it for a queue.
                broker.delete(QueueLayout(name))
            return Topic(self, name, partial(Queue, self))

    return App


def ready_letters(queue, waiting_on_broker):
    """Tests peek to see what was sent. A user may not, since it would count as a delivery."""
    store = queue.app.store
    Relay(store.database, store.access.catalog, store.carrier.broker).step()
    with store.access.reading() as connection:
        found = list(browsing.listed(connection, queue.name, State.READY, None))
    declarations = store.declarations()
    if not declarations[queue.name].is_topic:
        with suppress(NotProvisioned):  # A subscription has been removed.
            for envelope in waiting_on_broker(own_layout(declarations, queue.name)):
                row = packing.row_of(declarations, queue.name, envelope)
                found.append(Stored(queue.name, row, State.READY, None, None))
    found.sort(key=lambda stored: -stored.row.priority)
    return [letter for stored in found for letter in letters(stored)]
