"""Waiting for something that another thread or process will do."""

import time


def wait_until(condition, timeout=20):
    """Return the first truthy result of `condition()`, or fail after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"the condition was still {result!r} after {timeout} s")
        time.sleep(0.01)
    return result
