import subprocess
import sys

from clapboard.recording.reader import open_recording
from tests.support.bag_formats import read_image_bytes
from tests.support.bags import BagBuilder, build_simple_bag, make_noise_image

LIST_HEAVY_IMPORTS_SCRIPT = """
import sys
from clapboard.recording.image_reader import read_images
from clapboard.recording.reader import open_recording
recording = open_recording(sys.argv[1])
print(len(list(read_images(recording.get_image_stream("/cam/compressed").refs))))
print({"rosbags", "mcap", "cv2", "pydantic", "ruamel"} & set(sys.modules))
"""


def test_read_image_with_zero_filled_range_returns_no_data(tmp_path):
    (path,) = BagBuilder().add_images("/cam", [0], make_noise_image).write_recording(tmp_path / "bag").glob("*.mcap")
    content = bytearray(path.read_bytes())
    offset = content.index(b"\xff\xda") + 1000
    content[offset : offset + 1024] = bytes(1024)
    path.write_bytes(content)
    assert read_image_bytes(open_recording(path), "/cam") == [b""]


def test_reading_clapboard_recording_imports_no_heavy_library(tmp_path):
    directory = build_simple_bag(0.1).write_recording(tmp_path / "bag")
    output = subprocess.check_output([sys.executable, "-c", LIST_HEAVY_IMPORTS_SCRIPT, directory], text=True)
    assert output.split() == ["4", "set()"]
