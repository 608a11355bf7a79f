"""Turns a path or URL into a place. Only a URL loads fsspec."""

import os
import re

from emacli.storage.places import Place


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+]+://", text) is not None


def locate(path: str | Place) -> Place:
    if isinstance(path, Place):
        return path
    if is_url(path):
        from emacli.storage.remote import open_url

        return open_url(path)
    return Place(path if os.path.lexists(path) else os.path.expanduser(path))
