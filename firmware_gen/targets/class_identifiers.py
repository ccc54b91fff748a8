"""Derives the names of the class enumerators in `model.h` from class labels."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from firmware_gen.compiler.codegen.c_syntax import make_c_identifier


def make_class_identifiers(labels: Sequence[str]) -> list[str]:
    """Return a unique suffix of upper-case ASCII letters, digits and underscores for each of `labels`.

    A label without ASCII letters or digits gives its index. Labels that give the same suffix all get their index
    appended, so that a program cannot use the ambiguous name.
    """
    stems = [make_c_identifier(_remove_accents(label)).upper() or str(index) for index, label in enumerate(labels)]
    stem_counts = Counter(stems)
    used_identifiers, identifiers = set(stems), []
    for index, identifier in enumerate(stems):
        if stem_counts[identifier] > 1:
            while identifier in used_identifiers:
                identifier += f"_{index}"
            used_identifiers.add(identifier)
        identifiers.append(identifier)
    return identifiers


def _remove_accents(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    return "".join(character for character in decomposed if not unicodedata.combining(character))
