"""Evaluates the observed messages as one take, with the same code that accepts or excludes a take at export."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from clapboard.episodes.evaluation import evaluate_takes
from clapboard.episodes.feature_selection import select_exported_features
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import Mark, encode_mark
from clapboard.messages.protocol.topics import MARKS_TOPIC
from clapboard.messages.serializer import serialize_message
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter
from clapboard.rig.episodes import SegmentationConfig
from clapboard.rig.model import Rig
from clapboard.station.doctor.findings import Finding
from clapboard.station.graph_snapshot import GraphSnapshot, TrialRecording
from clapboard.timeline.builder import build_timeline

MARK_TYPE = "std_msgs/msg/String"
# The take starts this fraction of the observation after its start, and stops as long before its end, since a row needs
# messages on both sides of it.
MARGIN_FRACTION = 0.2
# The take is short and the robot may be at rest, so only its data is evaluated.
SETTINGS = SegmentationSettings(segment="marks", min_length_s=0, trim_idle=False, corrections=False)


def check_trial_take(rig: Rig, snapshot: GraphSnapshot) -> Iterator[Finding]:
    """Yield whether export would accept the messages in `snapshot` as a take.

    Features with a topic that has sent nothing are omitted: their device is not running, or they are sent on change.
    """
    trial = snapshot.trial_recording
    if trial is None:
        return
    configs_by_feature = {**{key: [camera] for key, camera in rig.cameras.items()}, **rig.sources}
    omitted_features = {
        key
        for key, configs in configs_by_feature.items()
        if any(snapshot.resolve_topic(config.topic) not in trial.topics for config in configs)
    }
    if omitted_features == configs_by_feature.keys():
        return
    features = {key: feature for key, feature in rig.features.items() if key not in omitted_features}
    # The rig's own segmentation may read topics that are sent only during a take.
    trial_rig = rig.model_copy(update={"features": features, "episodes": SegmentationConfig()})
    with tempfile.TemporaryDirectory() as directory:
        reason = _find_exclusion_reason(trial_rig, _write_recording(trial, Path(directory, "trial")))
    if reason:
        yield Finding("take", "error", "take", f"Export would reject a take of the observed messages: {reason}")
    else:
        scope = f", without {', '.join(sorted(omitted_features))}" if omitted_features else ""
        yield Finding("take", "ok", "take", f"Export would accept a take of the observed messages{scope}.")


def _write_recording(trial: TrialRecording, directory: Path) -> Path:
    margin_ns = int(MARGIN_FRACTION * (trial.end_ns - trial.start_ns))
    with RecordingWriter(directory) as writer:
        for name, topic in trial.topics.items():
            writer.write_messages(writer.add_topic(name, topic.type_name, topic.schema_text), topic.messages)
        marks_id = writer.add_topic(f"/{MARKS_TOPIC}", MARK_TYPE, "string data")
        start_ns, stop_ns = trial.start_ns + margin_ns, trial.end_ns - margin_ns
        for mark, mark_ns in ((Mark("start", task="trial"), start_ns), (Mark("stop"), stop_ns)):
            payload = serialize_message(MARK_TYPE, {"data": encode_mark(mark)})
            writer.write_message(marks_id, payload, mark_ns, mark_ns)
    return directory


def _find_exclusion_reason(rig: Rig, directory: Path) -> str | None:
    try:
        recording = open_recording(directory)
        features = select_exported_features(recording, rig)
        [take] = evaluate_takes(build_timeline(recording, features.timeline_rig), features, SETTINGS).takes
    except ClapboardError as error:
        return str(error).replace(str(directory), "the observed messages")
    return f"{take.exclusion.message.rstrip('.')}." if take.exclusion else None
