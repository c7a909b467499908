"""Helpers for tests that run device nodes."""

OK, WARN, ERROR = range(3)


class DiagnosticsMonitor:
    """Collects the statuses on /diagnostics."""

    def __init__(self, ros):
        from diagnostic_msgs.msg import DiagnosticArray

        self._ros, self._messages = ros, ros.collect_messages(DiagnosticArray, "/diagnostics")

    def wait_for_status(self, device_name, level, text=""):
        """Return the next status of `device_name` that has `level` and contains `text`."""

        def find_status():
            for message in self._messages:
                for status in message.status:
                    if (status.hardware_id, status.level[0]) == (device_name, level) and text in status.message:
                        return status
            return None

        self._messages.clear()
        return self._ros.spin_until(find_status, f"{device_name} to report {text!r}")

    def wait_for_disarmed_station(self, *other_device_names):
        """Wait until the other devices are OK and the follower is connected and disarmed."""
        for device_name in other_device_names:
            self.wait_for_status(device_name, OK)
        self.wait_for_status("follower", WARN, "Disarmed")


def run_arm_command(ros, *arguments):
    """Run `clapboard arm` and return its output. It is retried, as it fails until the follower discovers its leader."""
    for _ in range(3):
        process = ros.start_clapboard("arm", *arguments)
        ros.spin_until(lambda process=process: process.poll() is not None, "clapboard arm")
        if process.returncode == 0:
            break
    return process.finish()
