"""Names for the Linux key codes that pedals send (linux/input-event-codes.h)."""

from clapboard.errors import format_choices

# Each row of the keyboard has consecutive codes, starting at the dictionary key.
_KEYBOARD_ROWS = {2: "1234567890", 16: "qwertyuiop", 30: "asdfghjkl", 44: "zxcvbnm"}
KEY_CODES = {
    **{key: first_code + index for first_code, row in _KEYBOARD_ROWS.items() for index, key in enumerate(row)},
    **{"esc": 1, "backspace": 14, "tab": 15, "enter": 28, "space": 57},
    **{"up": 103, "pageup": 104, "left": 105, "right": 106, "down": 108, "pagedown": 109},
    **{f"f{1 + index}": 59 + index for index in range(10)},
    **{"f11": 87, "f12": 88},
    **{f"f{13 + index}": 183 + index for index in range(12)},
    **{f"btn_{index}": 256 + index for index in range(10)},
}
MAX_KEY_CODE = 0x2FF


def parse_key_code(name: str) -> int:
    """Return the code for a `name` such as `a`, `KEY_A` or `30`, or raise ValueError.

    A single digit means that digit's key, not a code.
    """
    key = name.lower().removeprefix("key_")
    if key in KEY_CODES:
        return KEY_CODES[key]
    if key.isascii() and key.isdigit() and int(key) <= MAX_KEY_CODE:
        return int(key)
    raise ValueError(f"'{name}' is neither a key's name nor its code. {format_choices(key, KEY_CODES, 'names')}")


def get_key_name(code: int) -> str:
    """Return the name of the key with `code`, or the code in decimal if it has no name."""
    return next((name for name, key_code in KEY_CODES.items() if key_code == code), str(code))
