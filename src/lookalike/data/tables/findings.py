"""Labels that list several findings, as `Mass|Effusion`, `16 0` and `['a', 'b']` do."""

import re
from collections import defaultdict
from collections.abc import Collection

_JOINER = re.compile(r"[|;,+&/\n]|\band\b")
_GAP = re.compile(r"[|;,+&/\s_\-\[\](){}'\"]+")
_LIST = re.compile(r"""[\[({]\s*['"][^'"]*['"][,\s]+['"]|\[[^,\]]+,[^\]]+\]$|\[ *\d+( +\d+)+\]$""")
# A name has a space after its comma. 1,5 may be a decimal and 1,000 a thousand.
_BARE_LIST = re.compile(r"\d+( +\d+)+|\d+(, \d+)+|\d+(,\d\d?){2,}|\(\d+(, ?\d+)+\)|[^,]*[^\W\d],[^\W\d].*")
# The order of their parts is part of the name: Gleason 3+4, ages 10-19, a shunt from left to right.
_ORDERED = re.compile(r"\d ?[+\-/_] ?\d|(?<![a-z])(to|on|in|of|over|than|vs)(?![a-z])")
_MOST_WORDS = 32

_Words = tuple[str, ...]


def surely_several(labels: Collection[str]) -> set[str]:
    """A name such as "head and neck" is one finding, unless its parts are classes too."""
    counts = _classes_among_parts(labels)
    return {label for label, count in counts.items() if "|" in label or count >= (1 if ";" in label else 2)}


def perhaps_several(labels: Collection[str]) -> set[str]:
    found = {label for label, count in _classes_among_parts(labels).items() if count or ";" in label}
    found |= {label for label in labels if _LIST.match(label) or _BARE_LIST.fullmatch(label)}
    words = {label: _words(label) for label in labels if not _ORDERED.search(label.casefold())}
    words = {label: own for label, own in words.items() if 0 < len(own) <= _MOST_WORDS}
    classes = set(words.values())
    orders: dict[_Words, set[_Words]] = defaultdict(set)
    for own in classes:
        orders[tuple(sorted(own))].add(own)
    combined = _are_combinations(classes)
    return found | {
        label
        for label, own in words.items()
        # "mild-moderate" lies between two classes.
        if len(orders[tuple(sorted(own))]) > 1
        or (own[1:] and combined)
        or (own != tuple(label.casefold().split("-")) and _is_made_of(own, classes))
    }


def _classes_among_parts(labels: Collection[str]) -> dict[str, int]:
    known = set(map(_bare, labels))
    parts = {label: [part.strip() for part in _JOINER.split(label)] for label in labels}
    return {label: sum(_bare(part) in known for part in own) for label, own in parts.items() if all(own) and own[1:]}


def _bare(label: str) -> str:
    return label.strip("[]'\" ").casefold()


def _words(label: str) -> _Words:
    return tuple(word for word in _GAP.split(label.casefold()) if word and word != "and")


def _is_made_of(words: _Words, classes: set[_Words]) -> bool:
    """Whether it is the names of other classes, one after another."""
    cuts = [0]
    for end in range(1, len(words) + 1):
        if any(end - start < len(words) and words[start:end] in classes for start in cuts):
            cuts.append(end)
    return cuts[-1] == len(words)


def _are_combinations(classes: set[_Words]) -> bool:
    """Tags make more labels than there are words, and most of the longer ones are another with one tag more."""
    vocabulary, longer = {word for own in classes for word in own}, [own for own in classes if own[2:]]
    extended = sum(any(own[:at] + own[at + 1 :] in classes for at in range(len(own))) for own in longer)
    return len(classes) > len(vocabulary) and len(set(map(len, classes))) > 2 and 2 * extended > len(longer)
