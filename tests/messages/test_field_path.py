import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clapboard.errors import ClapboardError
from clapboard.messages.field_path import iter_numeric_fields, resolve_field_path

TREE = {"a": [5, 6], "b": {"a": 7}}
PATH_ERROR_PATTERN = re.compile(
    r"'.+' is not a field path\. Write one like .*"
    r"|there is no field '.*'.* The fields are: a(, b)?\."
    r"|'.+' is a single value, with no '.*' inside\. End the path there\."
    r"|'.+' is a list\. Select an element, as in .*"
)


@pytest.mark.parametrize(
    ("path", "expected"),
    [("a", [5, 6]), ("a[1]", 6), ("a.0", 5), ("a[-2]", 5), ("a[:1]", [5]), ("a[1:1]", []), ("a[2]", None), ("b.a", 7)],
)
def test_resolve_valid_path_returns_node(path, expected):
    assert resolve_field_path(TREE, path) == expected


@settings(max_examples=200)
@given(st.text("ab.[]:-01 ", min_size=1, max_size=10))
def test_resolve_arbitrary_path_returns_node_or_raises_with_cause(path):
    try:
        node = resolve_field_path(TREE, path)
    except ClapboardError as error:
        assert PATH_ERROR_PATTERN.fullmatch(str(error))
    else:
        assert node in (None, 5, 6, 7, [], [5], [6], [5, 6], [6, 5], {"a": 7})


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("motors[1:3].q", {"motors[1].q": 1, "motors[2].q": 2}),
        ("motors[::3].q", {"motors[0].q": 0, "motors[3].q": 3}),
        ("motors[-2:].gains[1]", {"motors[2].gains[1]": 22, "motors[3].gains[1]": 23}),
        ("motors[3:]", {"motors[3].q": 3, "motors[3].gains[0]": 13, "motors[3].gains[1]": 23}),
        ("arms[:].motors[:1].q", {"arms[0].motors[0].q": 0, "arms[1].motors[0].q": 2}),
        ("motors[1:3][0].q", {"motors[1:3][0].q": 1}),
    ],
)
def test_resolve_slice_of_messages_selects_field_of_each_with_original_index(path, expected):
    motors = [{"q": index, "gains": [10 + index, 20 + index]} for index in range(4)]
    tree = {"motors": motors, "arms": [{"motors": motors[:2]}, {"motors": motors[2:]}]}
    assert dict(iter_numeric_fields(resolve_field_path(tree, path), path)) == expected


def test_resolve_field_of_array_without_slice_suggests_slice():
    with pytest.raises(ClapboardError, match=re.escape("motors[:].q")):
        resolve_field_path({"motors": [{"q": 0}]}, "motors.q")


def test_resolve_unknown_field_after_slice_lists_fields():
    with pytest.raises(ClapboardError, match=re.escape("no field 'x' in 'motors[0]'")):
        resolve_field_path({"motors": [{"q": 0}]}, "motors[:].x")
