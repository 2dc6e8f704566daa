"""The message with which a signature rejects a request, as TensorFlow and TF Serving report it."""

import codecs
import re

# `tf.Assert` prints each data item in brackets, with C escapes. The runtime adds node names on other lines.
_ASSERTION_PATTERN = re.compile(r"assertion failed: \[(.*)\]")


def extract_assertion_message(error_text: str) -> str | None:
    """Return the message of the failed assertion in `error_text`, or None if it reports no assertion."""
    assertion = _ASSERTION_PATTERN.search(error_text)
    if not assertion:
        return None
    try:
        message, _ = codecs.escape_decode(assertion[1].replace("] [", " ").encode())
    except ValueError:  # TensorFlow writes only valid escapes, so the text quotes a caller's value
        return None
    return message.decode(errors="replace")
