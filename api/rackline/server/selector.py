"""A parser for label selectors in the syntax of `kubectl -l`."""

import re
from typing import NamedTuple

from starlette.exceptions import HTTPException

_TERM_PATTERN = re.compile(
    r"""\s* (?: !\s* (?P<absent_key>[\w./-]+)
              | (?P<key>[\w./-]+) (?: \s* (?P<equality_operator>==?|!=) \s* (?P<value>[\w.-]*)
                                    | \s+ (?P<set_operator>in|notin) \s* \( (?P<values>[\w.,\s-]*) \) )? )
        \s* (?: , (?!$) | $ )""",
    re.VERBOSE | re.ASCII,
)


class Requirement(NamedTuple):
    """The value of the label `key` (None if absent) must be in `values`, or not in them if `is_negated`."""

    key: str
    values: frozenset[str | None]
    is_negated: bool


def parse_selector(selector: str) -> list[Requirement]:
    """Return the requirements of `selector`, or raise 422 if it is malformed."""
    requirements, remainder = [], selector.strip()
    while remainder:
        if not (term := _TERM_PATTERN.match(remainder)):
            raise HTTPException(
                422, f"labelSelector: cannot parse {remainder!r:.60}; expected, for example, team=nlp,!draft"
            )
        if operator := term["equality_operator"] or term["set_operator"]:
            values = frozenset(map(str.strip, (term["value"] or term["values"] or "").split(",")))
            requirements.append(Requirement(term["key"], values, is_negated=operator in ("!=", "notin")))
        elif term["absent_key"]:
            requirements.append(Requirement(term["absent_key"], frozenset([None]), is_negated=False))
        else:
            requirements.append(Requirement(term["key"], frozenset([None]), is_negated=True))
        remainder = remainder[term.end() :]
    return requirements
