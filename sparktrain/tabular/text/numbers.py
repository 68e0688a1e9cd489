"""Numbers as people write them: 1,234.5 and 1.234,5, $12, (5), 40% and $56.7M."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array

MARKS = ".", ","
OTHER_MARK = {".": ",", ",": "."}
# With a leading zero, or with more digits than a double holds.
CODE = r"^(0\d+|-?\d{16,})$"

# An amount, or else a name such as 3B.
LETTERED = r"^[\d.,]+ ?[kKMB]$"

_PLAIN = r"^[+-]?[\d.,]+$"
_WHOLE_PARTS = {
    ".": r"\d+|[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3}",  # the last as in India
    ",": r"\d+|[1-9]\d{0,2}(\.\d{3})+",
}
_NUMBERS = {
    mark: rf"^[+-]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?%?$"
    for mark, whole in _WHOLE_PARTS.items()
}
_SPACED_THOUSANDS = r"^[+-]?\d{1,3}([ '\x{2019}]\d{3})+([.,]\d*)?%?$"
_SCALES = {
    "e3": "(?i:k|thousand)",
    "e6": r"M|MM|(?i:mn|mio\.?|million)",
    "e9": "B|(?i:bn|billion)",
    "e12": "(?i:tn|trillion)",
}
_REWRITES = (
    (r"\x{2212}", "-"),
    # These letters are scales only after a currency. By itself, 5m is as likely a length.
    *((rf"(\p{{Sc}}.*\d) ?(?i:{letter})(\)?)$", rf"\1{letter}n\2") for letter in "mbt"),
    (r"^([-+(]?) *\p{Sc} *", r"\1"),
    (r" *\p{Sc} *([-)]?)$", r"\1"),
    (r" +%", "%"),
    (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),  # accountants' negatives
    *((rf"(\d) ?(?:{names})$", rf"\1{exponent}") for exponent, names in _SCALES.items()),
)


def matches(text: pa.Array, pattern: str) -> Array:
    """A numpy mask, which is false for nulls."""
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def bare(text: pa.Array) -> pa.Array:
    """Remove currencies and spaces, and turn scales into exponents. `parse` takes this form."""
    if matches(text, _PLAIN).all() or not matches(text, r"\p{Nd}").any():
        return text
    # Normalizing turns full-width digits into plain ones, and must not do so with a power.
    text = pc.utf8_normalize(pc.replace_substring_regex(text, r"\p{No}", "^"), "NFKC")
    for pattern, replacement in _REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    joined = pc.replace_substring_regex(text, r"[ '\x{2019}]", "")
    return pc.if_else(matches(text, _SPACED_THOUSANDS), joined, text)


def readable(text: pa.Array, mark: str) -> Array:
    """Which values are numbers, if this is the decimal mark."""
    return matches(text, _NUMBERS[mark])


def resemble_numbers(text: pa.Array) -> Array:
    """Which values are numbers with either decimal mark."""
    return readable(text, ".") | readable(text, ",")


def parse(text: pa.Array, mark: str) -> pa.Array:
    """Doubles, with a null for what is no number with this decimal mark."""
    text = pc.if_else(readable(text, mark), text, None)
    digits = text
    for old, new in ((OTHER_MARK[mark], ""), (mark, "."), ("%", "")):
        digits = pc.replace_substring(digits, old, new)
    values = pc.utf8_ltrim(digits, "+").cast(pa.float64())
    return pc.if_else(pc.ends_with(text, "%"), pc.divide(values, 100.0), values)
