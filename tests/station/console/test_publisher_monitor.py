"""The console reports two publishers of the same joints while they last."""

from clapboard.messages.protocol.recorder_status import RecorderStatus
from clapboard.rig.loader import parse_rig
from clapboard.station.console.health import AlertCode, StationHealth
from tests.support.bags import JOINT_NAMES, RIG_TEXT, make_sample_times
from tests.support.station.live_recording import add_take, build_session, get_final_reasons, monitor_recording


def test_second_publisher_raises_alert_and_excludes_take(tmp_path):
    bag = add_take(build_session(9), 2, 3)
    bag.add_joint_states("/joint_states", make_sample_times(4, 10, 1.01), JOINT_NAMES, lambda _: [0, 2])
    updates = monitor_recording(bag, tmp_path)
    health, alerts_by_time = StationHealth(parse_rig(RIG_TEXT, "rig"), now_s=0), {}
    health.on_recorder_status(RecorderStatus(folder=str(tmp_path), is_recording=True), now_s=0)
    for time_s, update in updates.items():
        health.stream_statuses = update.streams
        if alerts := health.find_alerts(now_s=0, is_take_open=False):
            alerts_by_time[time_s] = [(alert.code, alert.topic) for alert in alerts]
    assert 1 < min(alerts_by_time) < 3
    assert 4 < max(alerts_by_time) < 8
    assert all(alerts == [(AlertCode.PUBLISHER_CONFLICT, "/joint_states")] for alerts in alerts_by_time.values())
    assert "two publishers" in get_final_reasons(updates)[0]
