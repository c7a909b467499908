"""Reading rig and calibration files, and the errors for invalid ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.errors import ClapboardError
from clapboard.rig.calibration import Calibration, Latency
from clapboard.rig.loader import dump_calibration, get_calibration_path, list_shipped_rigs, load_rig, parse_rig
from clapboard.rig.model import Rig

RIG_TEXT = """\
robot_type: so_follower
fps: 30
features:
  observation.images.world: {topic: /cam/world/compressed}
  observation.images.wrist: {topic: /cam/wrist/image_raw, resize: {width: 320, height: 240}}
  observation.state: {topic: /joint_states, joints: [shoulder_pan, elbow_flex, gripper]}
  action:
    - {topic: /teleop/joint_command, joints: [shoulder_pan, elbow_flex]}
    - {topic: /gripper/command, fields: [data], names: [Greifer_é], on_silence: hold}
record: [/ft_sensor/*]
devices: {}
"""


def test_parse_rig_preserves_feature_order_and_kind():
    rig = parse_rig(RIG_TEXT, "rig.yaml")
    assert list(rig.cameras) == ["observation.images.world", "observation.images.wrist"]
    assert [source.topic for source in rig.sources["action"]] == ["/teleop/joint_command", "/gripper/command"]


def test_rig_dumped_as_json_parses_to_equal_rig():
    rig = parse_rig(RIG_TEXT, "rig.yaml")
    assert Rig.model_validate(rig.model_dump(mode="json", by_alias=True)) == rig


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected"),
    [
        ("on_silence", "on_silnce", r"line 9: features > action\[1\] > on_silnce: .*Did you mean 'on_silence'"),
        ("robot_type", "Robot_Type", r"line 1: .*Did you mean 'robot_type'"),
        ("hold", "hodl", r"line 9: .*on_silence.*'gap', 'hold' or 'zero'"),
        ("fps: 30", "fps: 29,97", r"line 2: fps: '29,97'.*decimal point"),
        ("fps: 30", "fps: .nan", r"line 2: fps"),
        ("topic: /joint_states, ", "", r"line 6: features > observation.state: 'topic' is missing"),
        ("width: 320", "width: 0", r"line 5: .*resize > width"),
        ("robot_type", "fps", r'line 2: found duplicate key "fps"'),
        ("[data]", "data", r"line 9: .*fields.*Write a list"),
        ("  action", "\taction", r"line 7: indented with a tab"),
        ("fps: 30", "fps:\u00a030", r"line 2: a no-break space follows the colon"),
        ("/joint_states", "“/joint_states”", r"line 6: .*curly quotes"),
        ("elbow_flex, gripper", "gripper, gripper", r"line 6: .*'gripper' twice"),
        ("on_silence: hold", "scale: [1, 2]", r"line 9: .*2 values for 1 columns"),
        ("observation.state", "timestamp", r"line 6: .*cannot name a feature"),
        ("images.world", "images.../world", r"line 4: .*cannot name a feature"),
        ("  action", "  Actions", r"line 7: .*policies look for 'action'"),
        ("fps: 30", "format_version: 2\nnew_key: 1", r"format version 2.*Upgrade"),
    ],
)
def test_parse_rig_error_names_key_line_and_fix(valid_text, invalid_text, expected):
    with pytest.raises(ClapboardError, match=expected):
        parse_rig(RIG_TEXT.replace(valid_text, invalid_text), "rig.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_load_rig_accepts_unicode_encodings_and_line_endings(tmp_path, encoding, line_end):
    path = tmp_path / "rig.yaml"
    path.write_bytes(RIG_TEXT.replace("\n", line_end).encode(encoding))
    assert load_rig(path).rig == parse_rig(RIG_TEXT, "rig.yaml")


def test_load_rig_with_legacy_encoding_raises(tmp_path):
    path = tmp_path / "rig.yaml"
    path.write_bytes(RIG_TEXT.encode("cp1252"))
    with pytest.raises(ClapboardError, match=r"line 9: .*Save the file as UTF-8"):
        load_rig(path)


def test_load_rig_over_size_limit_raises(tmp_path):
    (tmp_path / "big.yaml").write_text("#" * (2 << 20))
    with pytest.raises(ClapboardError, match="limit of 1 MiB"):
        load_rig(tmp_path / "big.yaml")


@pytest.mark.parametrize("depth", [40, 2000])
def test_parse_rig_over_nesting_limit_raises(depth):
    with pytest.raises(ClapboardError, match="nested"):
        parse_rig("features:\n" + "- " * depth + "x", "rig.yaml")


def test_parse_rig_over_alias_expansion_limit_raises():
    aliases = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 10}]\n" for n in range(1, 12))
    with pytest.raises(ClapboardError, match="aliases"):
        parse_rig(aliases, "rig.yaml")


@pytest.mark.slow
@given(st.integers(0, len(RIG_TEXT)), st.integers(0, 12), st.text("\n :-[]{},'\"&*!|>#?%@0a.", max_size=4))
def test_parse_rig_after_random_edit_succeeds_or_names_file(offset, deleted_count, inserted_text):
    try:
        assert parse_rig(RIG_TEXT[:offset] + inserted_text + RIG_TEXT[offset + deleted_count :], "rig.yaml").features
    except ClapboardError as error:
        assert str(error).startswith("rig.yaml")


def test_load_rig_reads_calibration_beside_rig(tmp_path):
    path = tmp_path / "rig.yaml"
    path.write_text(RIG_TEXT, encoding="utf-8")
    calibration = Calibration(latency={"observation.images.world": Latency(latency_ms=41.5)})
    get_calibration_path(load_rig(path)).write_text(dump_calibration(calibration))
    assert load_rig(path).calibration == calibration


def test_load_rig_with_missing_named_calibration_raises(tmp_path):
    path = tmp_path / "rig.yaml"
    path.write_text(RIG_TEXT + "calibration: missing.yaml\n", encoding="utf-8")
    with pytest.raises(ClapboardError, match=r"missing\.yaml"):
        load_rig(path)


@pytest.mark.parametrize("name", list_shipped_rigs())
def test_load_rig_accepts_shipped_name(name):
    assert load_rig(name).rig.cameras


def test_load_rig_with_unknown_name_suggests_shipped_rig():
    with pytest.raises(ClapboardError, match="Did you mean 'sim'"):
        load_rig("simm")
