"""The exception for invalid user input, and helpers that format error text safely."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# Characters that a terminal interprets or XML forbids: control characters except line feed, bidirectional overrides,
# and non-characters.
_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with unsafe characters replaced by backslash escapes.

    Every error message, log line, table and progress bar is escaped with this function.
    """
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class InputError(ValueError):
    """Invalid options or data.

    Raise it either on every rank, or on any rank inside `Communicator.synchronize_errors`.
    """

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest match X to `word` in `candidates`, or "" if none is close."""
    close_matches = get_close_matches(word, list(candidates), n=1)
    return f" Did you mean {close_matches[0]}?" if close_matches else ""
