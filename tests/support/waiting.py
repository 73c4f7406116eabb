"""Waiting for something that another thread or process will do."""

import time


def wait_until(condition, timeout=20, pause=0.01):
    """Return the first truthy result of `condition()`, or fail after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"the condition was still {result!r} after {timeout} s")
        time.sleep(pause)
    return result


def wait_until_woken(exchange, pollers=1):
    """Repeat `exchange()` until it is shown to be ended by a notification, and not by a poll.

    Workers and waiters each poll once a second, so polls cannot end this many in two seconds.
    """
    __tracebackhide__ = True

    def outruns_the_polls():
        began = time.monotonic()
        for _ in range(2 * pollers + 1):
            exchange()
        return time.monotonic() - began < 2

    wait_until(outruns_the_polls)
