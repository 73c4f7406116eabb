"""One listener for the database's notifications and the broker's deliveries."""

from ferryq.brokers.receivers import Receivers
from ferryq.brokers.relay_threads import WorkerRelay
from ferryq.storage.notifications import Listener, Notification
from ferryq.storage.send_plan import IN_OUTBOX
from ferryq.storage.wake_pipe import WakePipe


class BrokerListener:
    """A `Listener` that tells of deliveries as the database's tells of sends."""

    def __init__(
        self, database: Listener, arrivals: WakePipe, receivers: Receivers, relay: WorkerRelay
    ) -> None:
        self._database, self._arrivals = database, arrivals
        self._receivers, self._relay = receivers, relay

    def filenos(self) -> list[int]:
        return [*self._database.filenos(), self._arrivals.fileno()]

    def poll_interval(self) -> float:
        return self._database.poll_interval()

    def receive(self) -> list[Notification]:
        notifications = self._database.receive()
        if IN_OUTBOX in notifications:
            self._relay.wake()
        if not self._arrivals.was_woken():
            return notifications
        if self._receivers.due:
            # This brings forward the next heartbeat, which opens them.
            notifications.append(Notification("declarations"))
        for receiver in self._receivers.all():
            for priority in receiver.new_priorities():
                notifications.append(Notification("ready", receiver.queue, priority))
            if receiver.to_park():
                notifications.append(Notification("waiting", receiver.queue))
        return notifications

    def close(self) -> None:
        self._database.close()
