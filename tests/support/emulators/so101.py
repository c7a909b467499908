"""The shipped so101 rig, with every device emulated."""

from contextlib import ExitStack

from clapboard.common.files.user_files import dump_yaml, parse_yaml
from clapboard.rig.loader import list_shipped_rigs
from tests.support.emulators.cameras import build_test_jpeg, write_mjpeg
from tests.support.emulators.pedals import KeyboardPedals
from tests.support.emulators.servos import FeetechArm


class EmulatedSo101(ExitStack):
    """Creates the devices in `directory`, and unplugs them at the end of the `with` block.

    `rig_path` is a copy of the shipped rig file with the emulators' paths. `overrides` maps a device's name to further
    keys for it.
    """

    def __init__(self, directory, **overrides):
        super().__init__()
        self.jpegs = [build_test_jpeg(index) for index in range(30)]
        self.videos = {name: write_mjpeg(directory / f"{name}.avi", self.jpegs) for name in ("front", "wrist")}
        self.leader = self.enter_context(FeetechArm(directory / "leader"))
        self.follower = self.enter_context(FeetechArm(directory / "follower"))
        self.pedal = self.enter_context(KeyboardPedals(directory / "pedal"))
        self.calibrations = {
            "leader": self.leader.calibrate(directory / "leader.json"),
            "follower": self.follower.calibrate(directory / "follower.json", seed=40),
        }
        document = parse_yaml(list_shipped_rigs()["so101"].read_text(), "so101").data
        devices = document["devices"]
        for name, video_path in self.videos.items():
            devices[name]["path"] = video_path.name
        for name in self.calibrations:
            devices[name] |= {"port": name, "calibration": f"{name}.json"}
        devices["pedal"]["path"] = "pedal"
        for name, settings in overrides.items():
            devices[name] |= settings
        self.rig_path = directory / "so101.yaml"
        self.rig_path.write_text(dump_yaml(document))
