"""Finds the COCO classes that a text mentions, by CHAIR's rules."""

import functools
import re
from collections.abc import Iterable
from itertools import product

TOKEN_PATTERN = re.compile(r"\w+(?:[-/]\w+)*|\S")
ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub".split()  # noqa: SIM905
# Replacements for bigrams, so that "baby bird" does not count as a person.
COMPOUNDS = {
    **{f"{age} {animal}": animal for age, animal in product(("baby", "adult"), ANIMALS)},
    **{f"passenger {vehicle}": vehicle for vehicle in ("jet", "train")},
    "toilet seat": "toilet",
    "home plate": "",
    "train track": "",
}


class MentionExtractor:
    def __init__(self, synonym_lines: Iterable[str]) -> None:
        """Each of `synonym_lines` lists a class and then its synonyms."""
        import inflect  # This import takes seconds.

        # Entries are not stripped: the published scorers never match one with an extra space.
        rows = [line.split(", ") for line in synonym_lines]
        self.class_by_synonym = {synonym: row[0] for row in rows for synonym in row}
        bigrams = (name.strip() for name in self.class_by_synonym if len(name.split()) == 2)
        self._compounds = {bigram: bigram for bigram in bigrams} | COMPOUNDS
        self._vocabulary = {
            word for name in [*self.class_by_synonym, *self._compounds] for word in name.split()
        }
        self._singular_noun = functools.cache(inflect.engine().singular_noun)

    def find_mentions(self, text: str) -> list[str]:
        """Return the class of each mention in `text`, in order."""
        tokens = [self._singularize(token) for token in TOKEN_PATTERN.findall(text.lower())]
        terms, index = [], 0
        while index < len(tokens):
            compound = self._compounds.get(" ".join(tokens[index : index + 2]))
            terms.append(tokens[index] if compound is None else compound)
            index += 1 if compound is None else 2
        ignored_term = "seat" if "toilet" in terms else None
        return [
            self.class_by_synonym[term]
            for term in terms
            if term in self.class_by_synonym and term != ignored_term
        ]

    def _singularize(self, token: str) -> str:
        if token in self._vocabulary or not token.isalpha():
            return token
        return self._singular_noun(token) or token
