"""A large terminal font: glyphs of 3 by 5 pixels, drawn with half-block characters in three lines."""

import unicodedata

# Three pixels and one space.
CELLS_PER_GLYPH = 4
LINES_PER_GLYPH = 3
# Each octal digit is one row of three pixels, from the top.
_GLYPHS = {
    "A": "25755", "B": "65656", "C": "34443", "D": "65556", "E": "74647", "F": "74644", "G": "34553", "H": "55755",
    "I": "72227", "J": "11152", "K": "55655", "L": "44447", "M": "57755", "N": "65555", "O": "25552", "P": "65644",
    "Q": "25563", "R": "65655", "S": "34216", "T": "72222", "U": "55557", "V": "55552", "W": "55775", "X": "55255",
    "Y": "55222", "Z": "71247", "0": "75557", "1": "26227", "2": "71747", "3": "71317", "4": "55711", "5": "74717",
    "6": "74757", "7": "71111", "8": "75757", "9": "75717", " ": "00000", ".": "00002", ",": "00024", ":": "02020",
    "/": "11244", "-": "00700", "_": "00007", "'": "22000", '"': "55000", "!": "22202", "?": "61202", "(": "12221",
    ")": "42224", "+": "02720", ";": "02024", "%": "51245",
}  # fmt: skip
# Indexed by 2 * upper pixel + lower pixel.
_HALF_BLOCKS = " ▄▀█"


def render_large_text(text: str) -> list[str] | None:
    """Return the three lines that draw `text` in upper case without accents, or None if a glyph is missing."""
    characters = [char for char in unicodedata.normalize("NFKD", text.upper()) if not unicodedata.combining(char)]
    if not all(char in _GLYPHS for char in characters):
        return None
    # An empty sixth pixel row completes the third line.
    glyphs = [[*map(int, _GLYPHS[char]), 0] for char in characters]
    return [
        " ".join(_render_pixel_rows(glyph[2 * line], glyph[2 * line + 1]) for glyph in glyphs)
        for line in range(LINES_PER_GLYPH)
    ]


def _render_pixel_rows(upper_bits: int, lower_bits: int) -> str:
    """Return the three characters that draw two pixel rows, each given as a 3-bit mask."""
    return "".join(_HALF_BLOCKS[2 * (upper_bits >> bit & 1) + (lower_bits >> bit & 1)] for bit in (2, 1, 0))
