import pytest

from clapboard.messages.protocol.recording_format import is_marks_topic


@pytest.mark.parametrize(("topic", "expected"), [("/a/clapboard/marks", True), ("/noclapboard/marks", False)])
def test_is_marks_topic_matches_any_namespace(topic, expected):
    assert is_marks_topic(topic) == expected
