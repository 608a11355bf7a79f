"""Runs the user's evaluation on a candidate, and remembers the scores."""

import hashlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from emacli.base.errors import UsageError
from emacli.storage.staging import write_file

Evaluate = str | Callable[[Path], float]
_NUMBER = re.compile(r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b)", re.I | re.ASCII)
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


class EvaluationFailed(Exception):
    pass


class Evaluator:
    def __init__(self, evaluate: Evaluate, timeout: float | None) -> None:
        self._evaluate, self._timeout = evaluate, timeout
        self._words = _split(evaluate) if isinstance(evaluate, str) else []
        if timeout is not None and (timeout <= 0 or not self._words):
            raise UsageError("--timeout takes a positive number of seconds, and applies only to a command")

    @property
    def identity(self) -> object:
        """Changes when earlier scores can no longer be trusted, as when the script is edited."""
        if self._words:
            return [(word, os.path.isfile(word) and os.stat(word).st_mtime_ns) for word in self._words]
        code = getattr(self._evaluate, "__code__", None)
        return getattr(self._evaluate, "__qualname__", type(self._evaluate).__qualname__), code and code.co_code

    def score(self, path: Path) -> float:
        if isinstance(self._evaluate, str):
            score = self._run([word.replace("{}", str(path)) for word in self._words])
        else:
            try:
                score = float(self._evaluate(path))
            except Exception as error:
                raise EvaluationFailed(f"{type(error).__name__}: {error}") from error
        if not math.isfinite(score):
            raise EvaluationFailed(f"its score is {score}")
        return score

    def _run(self, words: list[str]) -> float:
        # Files, not pipes: a chatty command cannot fill memory, and a child that lingers cannot block us.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True)
            try:
                status = process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise EvaluationFailed(f"timed out after {self._timeout:g} s") from None
            finally:
                if process.poll() is None:
                    _kill(process)
            printed, logged = _tail(out), _tail(err)
        if status:
            last_line = (logged.strip() or printed.strip()).rpartition("\n")[2]
            raise EvaluationFailed(f"exit status {status}: {last_line[-200:]}".rstrip(": "))
        numbers = _NUMBER.findall(printed)
        if not numbers:
            raise EvaluationFailed("it printed no number on standard output")
        return float(numbers[-1])


def _split(command: str) -> list[str]:
    try:
        words = shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
    except ValueError as error:
        raise UsageError(f"--eval: {error}") from None
    if "{}" not in command:
        raise UsageError("--eval needs {} where the candidate's path goes, as in 'python eval.py {}'")
    if {"|", "&&", "||", ";", ">", "2>&1"} & set(words) or re.match(r"\w+=", words[0]):
        raise UsageError(
            "--eval runs without a shell. For pipes or variables, use: sh -c 'eval.sh \"$1\" | tail' sh {}"
        )
    if shutil.which(words[0]) is None:
        raise UsageError(f"--eval: the program '{words[0]}' was not found")
    return words


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - (1 << 16)))
    return _COLOUR.sub("", file.read().decode(errors="replace"))


class Scores:
    """Saved after each evaluation, so that an interrupted run resumes. They hold only for the same `context`."""

    def __init__(self, path: Path, context: object) -> None:
        self._path = path
        self._context = hashlib.sha256(ascii(context).encode()).hexdigest()
        self.known: dict[str, float] = {}
        with suppress(FileNotFoundError):
            saved = json.loads(path.read_bytes())
            self.known = saved["scores"] if saved["context"] == self._context else {}

    def add(self, name: str, score: float) -> None:
        self.known[name] = score
        write_file(self._path, json.dumps({"context": self._context, "scores": self.known}).encode())

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
