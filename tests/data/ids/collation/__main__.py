"""`python -m tests.data.ids.collation` writes the table of `sparktrain.data.collation`.

It asks the ICU that comes with pyspark, and needs a JDK. The table has only what ICU takes for
equal, and nothing of the order.
"""

import gzip
import itertools
import json
import subprocess
import unicodedata
from pathlib import Path

import pyspark

from sparktrain.data import collation

CONTINUES = 0xC0  # the bits that mark an element's second half, and in a first half its case
UNASSIGNED = 0xC0000  # from here on, code points stand for weights that no character has alone
# What each collation compares of an element's primary, secondary and tertiary weight, and case.
COMPARED = {
    "UNICODE": lambda p, s, t, case: (p, s, t),
    "UNICODE_CI": lambda p, s, t, case: (p, s),
    "UNICODE_AI": lambda p, s, t, case: (p, case if p else 0),
    "UNICODE_CI_AI": lambda p, s, t, case: (p,),
}


def joined_halves(halves):
    elements = []
    for half in halves:
        p, s, t = half >> 16, half >> 8 & 0xFF, half & 0x3F
        if half & CONTINUES == CONTINUES:
            high = elements.pop()
            elements.append((high[0] | p, high[1] | s, high[2] | t, high[3]))
        else:
            elements.append((p << 16, s << 8, t << 8, half & CONTINUES))
    return elements


def elements_by_unit():
    """Of the characters and contractions that are decomposed already."""
    (icu,) = Path(pyspark.__file__).parent.glob("jars/icu4j-*.jar")
    command = ["java", "-cp", icu, Path(__file__).with_name("Elements.java")]
    found = {}
    for line in subprocess.check_output(command, text=True).splitlines():
        points, halves = (map(int, part.split()) for part in line.split(";"))
        if unicodedata.is_normalized("NFD", unit := "".join(map(chr, points))):
            found[unit] = joined_halves(halves)
    return found


def plainness(unit):
    is_recent = unicodedata.category(unit[0]) == "Cn"
    return is_recent, unicodedata.normalize("NFKD", unit).lower() != unit, unit


def replacements(elements, compared):
    """Each weight is written as the plainest character that has it alone."""
    weights = {
        unit: [weight for weight in itertools.starmap(compared, own) if any(weight)]
        for unit, own in elements.items()
    }
    letters, spare = {}, map(chr, itertools.count(UNASSIGNED))
    for unit in sorted(weights, key=plainness):
        if len(unit) == len(weights[unit]) == 1:
            letters.setdefault(weights[unit][0], unit)
    for weight in itertools.chain(*weights.values()):
        letters[weight] = letters.get(weight) or next(spare)
    keys = {unit: "".join(map(letters.get, own)) for unit, own in weights.items()}
    return {unit: key for unit, key in keys.items() if key != unit}


if __name__ == "__main__":
    elements = elements_by_unit()
    table = {name: replacements(elements, compared) for name, compared in COMPARED.items()}
    data = gzip.compress(json.dumps(table, ensure_ascii=False).encode(), mtime=0)
    Path(collation.__file__).with_name(collation.TABLE).write_bytes(data)
