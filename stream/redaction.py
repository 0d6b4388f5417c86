"""Redaction of passwords and tokens from URLs in messages and logs."""

import logging
import re

# From the colon after a user name to the last @. The second alternative matches a mistyped scheme.
_USERINFO_PATTERN = re.compile(r"(://[^:/]*:|:(?!//|\s)).*@", re.DOTALL)
# Some cameras take the password in the path or query. It may contain &, so the match runs to the
# end of the text.
_FIELD_PATTERN = re.compile(
    r"((?:pas|pwd?|psw|token|secret|key|auth|sig)[a-z]*=|[?&]p=|Authorization: ).*",
    re.DOTALL | re.IGNORECASE,
)


def redact_credentials(text: str) -> str:
    """Replace anything in `text` that could be a URL's password or token with ***."""
    userinfo, field = _USERINFO_PATTERN.search(text), _FIELD_PATTERN.search(text)
    if userinfo and field and field.end(1) < userinfo.end():  # either could contain the other
        return text[: min(userinfo.end(1), field.end(1))] + "***"
    return _FIELD_PATTERN.sub(r"\1***", _USERINFO_PATTERN.sub(r"\1***@", text))


class RedactingHandler(logging.Handler):
    """Redacts the records of a logger and its children in place, before later handlers run."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = redact_credentials(record.getMessage()), ()
