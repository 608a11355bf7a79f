"""URLs as text."""

import re

# In hf://owner/repo@revision the @ is not a login, and a secret key may hold a slash.
LOGIN = re.compile(r"^[^/@]*@|^[^/@:]*:(?!\d+/)[^@?]*@")


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+]+://", text) is not None


def public(text: str) -> str:
    """A URL without its login and query string. Other text stays as it is."""
    if not is_url(text):
        return text
    scheme, rest = text.split("://", 1)
    return f"{scheme.lower()}://{re.split('[?#]', LOGIN.sub('', rest))[0]}"


def without_logins(text: str) -> str:
    """For text that has URLs in it, such as an evaluation's command."""
    return re.sub(r"(?<=://)[^\s/@]*@", "", text)
