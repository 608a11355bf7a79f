"""Options in messages. The command line shows them as flags, and the Python API as keyword arguments."""


def option(name: str, value: object = ...) -> str:
    """For the message of an error: `option("source", "ema")`, a switch as `option("force", True)`, or a bare name."""
    flag = "--" + name.replace("_", "-")
    return flag if value is ... or value is True else f"{flag} {value}"
