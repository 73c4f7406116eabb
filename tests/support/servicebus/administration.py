"""The stand-in's administration side: Service Bus's Atom API, for the entities that we use."""

import copy
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.support.servicebus.namespace import Entity

ATOM = "http://www.w3.org/2005/Atom"
CONNECT = "http://schemas.microsoft.com/netservices/2010/10/servicebus/connect"
COUNTS = "http://schemas.microsoft.com/netservices/2011/06/servicebus"
MATCH_ALL = f"""
<RuleDescription xmlns="{CONNECT}" xmlns:i="http://www.w3.org/2001/XMLSchema-instance">
  <Filter i:type="TrueFilter"><SqlExpression>1=1</SqlExpression></Filter>
  <Action i:type="EmptyRuleAction"/>
  <Name>$Default</Name>
</RuleDescription>"""
FOR_EVER = "P10675199DT2H48M5.4775807S"
DEFAULTS = {"Status": "Active", "DefaultMessageTimeToLive": FOR_EVER, "AutoDeleteOnIdle": FOR_EVER}
FIXED_AT_CREATION = ("RequiresSession", "EnablePartitioning", "RequiresDuplicateDetection")
BEFORE_THE_FIRST_RULE = {
    "LockDuration",
    "RequiresSession",
    "DefaultMessageTimeToLive",
    "DeadLetteringOnMessageExpiration",
    "DeadLetteringOnFilterEvaluationExceptions",
}


class Administration(BaseHTTPRequestHandler):
    """Its `server` is the namespace."""

    def parse_request(self):
        with self.server.mutex:
            self.server.used["management"] += 1
        return super().parse_request()

    def do_GET(self):
        with self.server.mutex:
            self.server.lookups.append(time.monotonic())
            if entity := self.server.entities.get(self._key):
                self._reply(200, self._entry(entity))
            elif self._parent_is_missing():
                self._refuse(404, "The topic or subscription does not exist.")
            else:  # Azure also answers for a missing queue or topic with an empty feed.
                entries = "".join(map(self._entry, self.server.children(self._key).values()))
                self._reply(200, f'<feed xmlns="{ATOM}"><title>List</title>{entries}</feed>')

    def do_PUT(self):
        body = ElementTree.fromstring(self.rfile.read(int(self.headers["Content-Length"])))
        description = body.find("{*}content")[0]
        for counts in description.findall("{*}CountDetails"):  # An update sends them back.
            description.remove(counts)
        is_update = "If-Match" in self.headers
        with self.server.mutex:
            entity = self.server.entities.get(self._key)
            if entity and not is_update:
                self._refuse(409, "The entity already exists.")
            elif not entity and (is_update or self._parent_is_missing()):
                self._refuse(404, "The entity does not exist.")
            elif problem := self._problem(entity, Entity("", description)):
                self._refuse(400, problem)
            else:
                entity = entity or self._create(description)
                entity.description = self._with_defaults(description)
                self.server.changed()
                self._reply(200 if is_update else 201, self._entry(entity))

    def do_DELETE(self):
        with self.server.mutex:
            if self._key in self.server.entities:
                self.server.delete(self._key)
                self.server.changed()
                self._reply(200, f'<entry xmlns="{ATOM}"/>')
            else:
                self._refuse(404, "The entity does not exist.")

    def log_message(self, *arguments):
        pass

    @property
    def _entity_path(self):
        return unquote(urlparse(self.path).path).strip("/")

    @property
    def _key(self):
        return self._entity_path.lower()

    def _parent_is_missing(self):
        """Paths alternate: topic/subscriptions/name/rules/name."""
        parts = self._key.split("/")
        parent = "/".join(parts[:-2] if len(parts) % 2 else parts[:-1])
        return bool(parent) and parent not in self.server.entities

    def _problem(self, before, after):
        if before and any(before.has(name) != after.has(name) for name in FIXED_AT_CREATION):
            return "That setting cannot be changed for an existing entity."
        largest = 102_400 if self.server.premium else 256
        if int(after.setting("MaxMessageSizeInKilobytes", 0)) > largest:
            return "MaxMessageSizeInKilobytes is too large for this tier."
        return None

    def _with_defaults(self, description):
        defaults = {} if description.tag.endswith("RuleDescription") else DEFAULTS
        if description.tag.endswith(("QueueDescription", "TopicDescription")):
            defaults = defaults | {"MaxMessageSizeInKilobytes": self.server.batch_limit // 1024}
        for name, value in defaults.items():
            if description.find(f"{{*}}{name}") is None:
                ElementTree.SubElement(description, f"{{{CONNECT}}}{name}").text = str(value)
        return description

    def _create(self, description):
        entity = Entity(self._entity_path.rpartition("/")[2], description)
        self.server.entities[self._key] = entity
        if description.tag.endswith("SubscriptionDescription"):
            rule = take_first_rule(description)
            name = rule.findtext(f"{{{CONNECT}}}Name")
            self.server.entities[f"{self._key}/rules/{name.lower()}"] = Entity(name, rule)
        return entity

    def _entry(self, entity):
        description = copy.deepcopy(entity.description)
        counts = ElementTree.SubElement(description, f"{{{CONNECT}}}CountDetails")
        active = ElementTree.SubElement(counts, f"{{{COUNTS}}}ActiveMessageCount")
        active.text = str(self.server.depth(entity))
        return (
            f'<entry xmlns="{ATOM}"><title>{escape(entity.name)}</title>'
            f'<content type="application/xml">{ElementTree.tostring(description, "unicode")}'
            "</content></entry>"
        )

    def _refuse(self, status, detail):
        self._reply(status, f"<Error><Code>{status}</Code><Detail>{detail}</Detail></Error>")

    def _reply(self, status, text):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/atom+xml;charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def take_first_rule(subscription):
    """Azure reads a description's elements in a fixed order, and ignores one that is misplaced."""
    given = subscription.find(f"{{{CONNECT}}}DefaultRuleDescription")
    if given is not None:
        earlier = list(subscription)[: list(subscription).index(given)]
        subscription.remove(given)
        if {element.tag.rpartition("}")[2] for element in earlier} <= BEFORE_THE_FIRST_RULE:
            given.tag = f"{{{CONNECT}}}RuleDescription"
            return given
    return ElementTree.fromstring(MATCH_ALL)
