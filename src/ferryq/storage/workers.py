"""The workers whose leases are in force, as each has described itself."""

from typing import Any

import msgspec

from ferryq.storage.link import Link


def live(link: Link) -> list[dict[str, Any]]:
    database = link.database
    return [
        msgspec.json.decode(details)
        for id, until, details in link.rows("select id, expires_at, details from ferryq_workers")
        if database.lease_end(id, until) >= database.now()
    ]
