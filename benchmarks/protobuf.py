"""Time the export of a protobuf recording beside that of the same data in CDR.

python -m benchmarks.protobuf [--seconds 60 --cameras 1 --runs 3]
"""

import cv2
import numpy as np

from benchmarks.export_variants import compare_exports, parse_arguments, prepare_recordings
from tests.support.bags import BagBuilder, encode_jpeg, make_noise_image, make_sample_times
from tests.support.protobuf import define_class, load_foxglove_class, make_timestamp, write_protobuf_mcap

FPS = 30
# The rate and the topics of a two-arm ABC station.
JOINT_RATE_HZ = 250
STATE_TOPICS, ACTION_TOPICS = (
    tuple(f"/{side}-arm-{role}" for side in ("left", "right")) for role in ("state", "action")
)
JOINT_NAMES = [f"joint_{index}" for index in range(7)]
ENCODINGS = {"cdr": "CDR", "arrays": "Protobuf, ABC's arrays", "structs": "Protobuf, foxglove.JointStates"}


def format_rig(camera_count):
    """Return the rig of every encoding. Latency is configured, so that no time goes into measuring it."""
    lines = ["fps: 30", "features:"]
    lines += [f"  observation.images.c{index}: {{topic: /c{index}, latency_ms: 0}}" for index in range(camera_count)]
    for key, topics in (("observation.state", STATE_TOPICS), ("action", ACTION_TOPICS)):
        lines.append(f"  {key}:")
        lines += [f"    - {{topic: {topic}, names: {[topic[1] + name for name in JOINT_NAMES]}}}" for topic in topics]
    return "\n".join(lines)


def write_recordings(directory, duration_s, camera_count):
    """Write the rig, and one MCAP file per key of ENCODINGS with the same images and joint values."""
    directory.mkdir()
    (directory / "rig.yaml").write_text(format_rig(camera_count))
    image_class, joint_states_class = load_foxglove_class("CompressedImage"), load_foxglove_class("JointStates")
    robot_state_class = define_class(
        "abc",
        RobotState="google.protobuf.Timestamp timestamp; repeated double position; repeated double velocity; "
        "repeated double torque",
    )
    bag, images, arrays, structs = BagBuilder(), [], [], []
    scene = cv2.resize(make_noise_image(0), (640, 480), interpolation=cv2.INTER_CUBIC)
    for frame, time_s in enumerate(make_sample_times(duration_s, FPS)):
        for index in range(camera_count):
            fields = {"format": "jpeg", "data": encode_jpeg(np.roll(scene, frame + 100 * index, axis=1))}
            bag.add_stamped_message(f"/c{index}", "sensor_msgs/msg/CompressedImage", time_s, fields, delay_s=0)
            images.append((time_s, f"/c{index}", image_class(timestamp=make_timestamp(time_s), **fields)))
    for time_s in make_sample_times(duration_s, JOINT_RATE_HZ):
        stamp = make_timestamp(time_s)
        for index, topic in enumerate(STATE_TOPICS + ACTION_TOPICS):
            position, velocity, effort = np.sin(time_s + index + np.arange(21)).reshape(3, 7)
            fields = {"name": JOINT_NAMES, "position": position, "velocity": velocity, "effort": effort}
            bag.add_stamped_message(topic, "sensor_msgs/msg/JointState", time_s, fields, delay_s=0)
            message = robot_state_class(timestamp=stamp, position=position, velocity=velocity, torque=effort)
            arrays.append((time_s, topic, message))
            joints = [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
            structs.append((time_s, topic, joint_states_class(timestamp=stamp, joints=joints)))
    bag.write_external_mcap(directory / "cdr.mcap")
    write_protobuf_mcap(directory / "arrays.mcap", images + arrays)
    write_protobuf_mcap(directory / "structs.mcap", images + structs)


def main():
    arguments = parse_arguments(__doc__)
    directory = prepare_recordings("protobuf", arguments, write_recordings)
    variants = {label: (directory / f"{key}.mcap", "--rig", directory / "rig.yaml") for key, label in ENCODINGS.items()}
    signals = f"four {JOINT_RATE_HZ} Hz joint topics"
    compare_exports(variants, arguments, signals=signals, label_heading="Encoding", baseline_name="CDR")


if __name__ == "__main__":
    main()
