"""Comparison of JSON values that may gain keys."""

import pytest


def assert_contains(actual, expected, ignored_keys=frozenset(), location="$"):
    """Assert that `actual` has every key and value of `expected`, at any depth. Lists must have the same length.

    The values of `ignored_keys`, such as sentences for people, may differ, but the keys must exist.
    """
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), location
        for key in expected.keys() - ignored_keys:
            assert_contains(actual[key], expected[key], ignored_keys, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, item in enumerate(expected):
            assert_contains(actual[index], item, ignored_keys, f"{location}[{index}]")
    else:
        assert actual == (pytest.approx(expected) if isinstance(expected, float) else expected), location
