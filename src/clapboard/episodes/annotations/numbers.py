"""Parse frame numbers and times as people and spreadsheets write them in different locales."""

import math
import re
from collections.abc import Iterable
from typing import Any
from unicodedata import normalize

# A comma that cannot separate thousands: "1,5", "0,123", "1234,567", "1.234,5".
DECIMAL_COMMA_PATTERN = re.compile(r"\d+,(\d{1,2}|\d{4,})|0,\d+|\d{4,},\d+|[\d.]+\.\d{3},\d+")
# One separator before exactly three digits: "1.234" and "1,234" are either a fraction or over a thousand.
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}(?P<separator>[.,])\d{3}")
# A space or an apostrophe between thousands: "1 234", "1'234".
DIGIT_GROUP_SEPARATOR_PATTERN = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
SECONDS_UNIT_PATTERN = re.compile(r"\s*(s|sec)$")
# Hours, minutes and seconds.
MAX_TIME_FIELD_COUNT = 3


class AmbiguousNumberError(ValueError):
    """The separator in a number may be either a decimal separator or a thousands separator."""


def has_decimal_comma(texts: Iterable[str]) -> bool:
    """Return whether any of `texts` shows unambiguously that their file uses a decimal comma."""
    return any(DECIMAL_COMMA_PATTERN.fullmatch(text) for text in texts)


def parse_frame_number(value: Any) -> float:
    """Return the cell `value` as a float without a fraction. Raises ValueError or OverflowError if it is not one."""
    if isinstance(value, str):
        text = _normalize_digits(value)
        if AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
            raise AmbiguousNumberError
        value = _parse_sexagesimal(text, max_field_count=1)
    number = _require_finite_number(value)
    if value % 1:
        raise ValueError("not an integer")
    return number


def parse_seconds(value: Any, *, uses_decimal_comma: bool, allows_thousands_comma: bool) -> float:
    """Return the cell `value`, such as 83.5, "83,5 s" or "1:23.5", in seconds.

    The two flags describe the file, and resolve "1,234" and "1.234". Raises AmbiguousNumberError if they do not, and
    ValueError or OverflowError if `value` is not a time.
    """
    if isinstance(value, str):
        text = SECONDS_UNIT_PATTERN.sub("", _normalize_digits(value))
        if match := AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
            is_point = match["separator"] == "."
            may_separate_thousands = (
                uses_decimal_comma if is_point else allows_thousands_comma and not uses_decimal_comma
            )
            if may_separate_thousands:
                raise AmbiguousNumberError
        value = _parse_sexagesimal(text, MAX_TIME_FIELD_COUNT)
    return _require_finite_number(value)


def _normalize_digits(text: str) -> str:
    """Convert full-width digits and the Unicode minus to ASCII, and remove spaces and apostrophes between thousands."""
    return DIGIT_GROUP_SEPARATOR_PATTERN.sub("", normalize("NFKC", text).replace("−", "-"))


def _parse_sexagesimal(text: str, max_field_count: int) -> float:
    """Parse up to `max_field_count` base-60 fields that are separated by colons."""
    if "," in text and "." in text:
        # The later of the two is the decimal separator.
        text = text.replace("," if text.rfind(",") < text.rfind(".") else ".", "")
    fields = [float(field) for field in text.replace(",", ".").split(":")]
    # float() accepts underscores.
    if len(fields) > max_field_count or "_" in text or any(not 0 <= field < 60 for field in fields[1:]):
        raise ValueError("not a time")
    return math.copysign(sum(abs(field) * 60**power for power, field in enumerate(reversed(fields))), fields[0])


def _require_finite_number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError("not a finite number")
    return float(value)
