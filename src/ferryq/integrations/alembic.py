"""Keeping Ferryq's tables out of the migrations that Alembic generates.

Alembic drops every table that no model describes. From 1.18 it loads this module as a plugin while
it is itself being imported, so nothing of Alembic's may be imported at the top.
"""

import logging
from typing import TYPE_CHECKING, Any

from ferryq.storage import migrations

if TYPE_CHECKING:
    from alembic.autogenerate.api import AutogenContext
    from alembic.operations.ops import UpgradeOps
    from alembic.runtime.plugins import Plugin
    from alembic.util import PriorityDispatchResult

__all__ = ["include_name"]

# Under Alembic's own logger, so that the line shows beside its "Detected removed table".
log = logging.getLogger("alembic.ferryq")


def include_name(name: str | None, type_: str, parent_names: Any) -> bool:
    """Tell Alembic to ignore Ferryq's tables: `context.configure(include_name=include_name)`."""
    return type_ != "table" or name not in _own_names()


def setup(plugin: "Plugin") -> None:
    """Register the plugin's comparator, to run after Alembic's own have made their operations."""
    from alembic.util import DispatchPriority

    plugin.add_autogenerate_comparator(
        _spare_own_tables, "autogenerate", "ferryq", priority=DispatchPriority.LAST
    )


def _spare_own_tables(context: "AutogenContext", upgrade: "UpgradeOps") -> "PriorityDispatchResult":
    from alembic.util import PriorityDispatchResult

    kept = [op for op in upgrade.ops if getattr(op, "table_name", None) not in _own_names()]
    if len(kept) < len(upgrade.ops):
        log.info("Ferryq manages its own tables, so the migration leaves them alone")
    upgrade.ops[:] = kept
    return PriorityDispatchResult.CONTINUE


def _own_names() -> frozenset[str]:
    return migrations.own_names("sqlite") | migrations.own_names("postgres")
