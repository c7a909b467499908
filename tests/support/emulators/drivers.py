"""Helpers for tests that run a device driver in its background thread."""

from tests.support.ros import wait_until


def wait_for_health(driver, text):
    """Wait until the health message of `driver` contains `text`, and return that health."""

    def find_health():
        health = driver.get_health()
        return health if text in health.message else None

    return wait_until(find_health, f"a health message with {text!r}")
