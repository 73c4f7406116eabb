"""The stand-in's state: entities, their messages, and the locks on them."""

import bisect
import itertools
import threading
import time
import uuid
from collections import Counter, deque
from dataclasses import dataclass, field

from proton import Message

from ferryq.policy.filters import Router
from tests.support.servicebus.encoding import unbatched

KIB = 1024
DETECTS_DUPLICATES = "RequiresDuplicateDetection"
CREDITS = {"message": 1, "filter": 1, "management": 10}
"""What the Standard tier charges for a message sent or received, a filter tried, and a call."""


@dataclass
class Stored:
    sequence: int
    enqueued: float
    sent: object
    deliveries: int = 0


@dataclass
class Entity:
    """A queue, topic, subscription or rule. `description` is its XML, as it was last put."""

    name: str
    description: object
    ready: list = field(default_factory=list)
    dead: list = field(default_factory=list)
    ids: set = field(default_factory=set)

    def setting(self, name, default=None):
        return self.description.findtext(f".//{{*}}{name}", default)

    def has(self, name):
        return self.setting(name) == "true"

    def detects_repeat(self, id):
        is_repeat = id in self.ids
        if self.has(DETECTS_DUPLICATES):
            self.ids.add(id)
        return is_repeat


@dataclass
class Lock:
    entity: Entity
    stored: Stored
    owner: object
    until: float


class Namespace:
    """Entities are keyed by lower-case path. Hold `mutex` to use any of this."""

    def __init__(self):
        self.mutex = threading.RLock()
        self.entities = {}
        self.locks = {}
        self.lock_seconds = 30
        self.premium = False
        self.used = Counter()
        self.live_traffic = []
        """Each is a topic and the properties of what is sent to it after every change."""
        self.lookups = []
        self.settlement_seconds, self.deliveries_a_tick = 0, None
        self.settlements_under_way = deque()
        """Each is the time at which one began, its delivery and its lock's token."""
        self._throttled_sends = 0
        self._renewals = 0
        self._sequence = itertools.count(1)

    def children(self, path):
        return {key: each for key, each in self.entities.items() if key.rpartition("/")[0] == path}

    def delete(self, path):
        for key in [key for key in self.entities if f"{key}/".startswith(f"{path}/")]:
            del self.entities[key]

    def delete_all(self):
        self.entities.clear()
        self.live_traffic.clear()

    def set_premium(self, premium):
        self.premium = premium

    @property
    def batch_limit(self):
        return (1024 if self.premium else 256) * KIB

    def message_limit(self, path):
        """On Premium each queue and topic has a limit of its own."""
        entity = self.entities.get(path.partition("/")[0])
        own = entity and entity.setting("MaxMessageSizeInKilobytes")
        return int(own) * KIB if own else self.batch_limit

    def peek(self, path):
        ready = self.entities[path.lower()].ready if path.lower() in self.entities else []
        return [(it.sent.message.properties, it.sent.message.body.hex()) for it in ready]

    def depth(self, entity):
        return len(entity.ready) + sum(lock.entity is entity for lock in self.locks.values())

    def send(self, path, messages):
        is_topic = self.entities[path].description.tag.endswith("TopicDescription")
        rules = self._rules(path)
        router = Router(rules if is_topic else [(None, path)])
        self.used.update(message=len(messages), filter=len(messages) * len(rules))
        for sent in messages:
            message, sequence = sent.message, next(self._sequence)
            if self.entities[path].detects_repeat(message.id):
                continue
            for target in set(router.match(visible_to_rules(message), message.subject, message.id)):
                self.entities[target].ready.append(Stored(sequence, time.time(), sent))

    def keep_sending(self, topic, properties):
        self.live_traffic.append((topic.lower(), properties))

    def changed(self):
        for topic, properties in self.live_traffic:
            body = str(next(self._sequence)).encode()
            message = Message(body=body, properties=properties, inferred=True)
            self.send(topic, unbatched(message.encode())[0])

    def expire(self, path):
        """Let the time to live pass, if the entity has one."""
        entity = self.entities[path.lower()]
        if not entity.setting("DefaultMessageTimeToLive").startswith("P10675199D"):
            entity.dead += entity.ready if entity.has("DeadLetteringOnMessageExpiration") else []
            entity.ready.clear()

    def take_credits(self):
        used, self.used = self.used, Counter()
        return sum(CREDITS[operation] * count for operation, count in used.items())

    def take_lookups(self):
        lookups, self.lookups = self.lookups, []
        return lookups

    def slow_down(self, settlement_seconds, deliveries_a_tick):
        self.settlement_seconds, self.deliveries_a_tick = settlement_seconds, deliveries_a_tick

    def count_settlements_under_way(self):
        return len(self.settlements_under_way)

    def lock_next(self, entity, owner):
        self.used["message"] += 1
        token = uuid.uuid4()
        self.locks[token] = Lock(
            entity, entity.ready.pop(0), owner, time.time() + self.lock_seconds
        )
        return token

    def renew(self, token):
        self._renewals += 1
        self.locks[token].until = time.time() + self.lock_seconds
        return self.locks[token].until

    def unlock(self, token, *, counted=True):
        lock = self.locks.pop(token)
        lock.stored.deliveries += counted
        exhausted = lock.stored.deliveries >= int(lock.entity.setting("MaxDeliveryCount", 10))
        destination = lock.entity.dead if exhausted else lock.entity.ready
        bisect.insort(destination, lock.stored, key=lambda stored: stored.sequence)

    def lose_locks(self, which=lambda lock: True):
        for token in [token for token, lock in self.locks.items() if which(lock)]:
            self.unlock(token)

    def set_lock_seconds(self, seconds):
        self.lock_seconds = seconds

    def throttle(self, sends):
        left, self._throttled_sends = self._throttled_sends, sends
        return left

    def refuses_send(self):
        return self.throttle(max(0, self._throttled_sends - 1)) > 0

    def count_renewals(self):
        return self._renewals

    def count_active(self, path):
        return self.depth(self.entities[path.lower()])

    def count_dead_letters(self, path):
        return len(self.entities[path.lower()].dead)

    def _rules(self, topic):
        return [
            (rule.setting("SqlExpression"), subscription)
            for subscription in self.children(f"{topic}/subscriptions")
            for rule in self.children(f"{subscription}/rules").values()
        ]


def visible_to_rules(message):
    """Rules read the system properties from the message's own fields, and from nowhere else."""
    fields = {
        "sys.CorrelationId": message.correlation_id,
        "sys.To": message.address,
        "sys.ReplyTo": message.reply_to,
    }
    own = {name: it for name, it in (message.properties or {}).items() if name[:4] != "sys."}
    return own | {name: value for name, value in fields.items() if value is not None}
