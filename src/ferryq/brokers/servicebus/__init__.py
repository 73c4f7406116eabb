"""Azure Service Bus, through the official SDK. Importing this package does not import the SDK."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ServiceBus:
    """A namespace such as `shop.servicebus.windows.net`, and a credential from azure-identity."""

    namespace: str
    credential: Any = field(repr=False)
