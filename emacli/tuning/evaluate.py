"""The user's evaluation: a command, or a function of a path, a state dict or a model."""

import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

from emacli.base.errors import EmacliError, UsageError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.tuning.reading import Reading, UnclearScore, field, read_score

Evaluate = str | Callable[[Any], Any]
TAIL = 1 << 20  # bytes of output in which the score is looked for


class EvaluationFailed(Exception):
    pass


class Command:
    def __init__(self, text: str, key: str | None, timeout: float | None) -> None:
        self._words, self._key, self._timeout = _split(text), key, timeout
        self.identity: object = (self._words, key)

    def score(self, path: Path, log: Callable[[], Path]) -> Reading:
        words = [word.replace("{}", str(path)) for word in self._words]
        # Files, not pipes: a chatty command cannot fill memory, and a child that lingers cannot block us.
        with log().open("w+b") as out, tempfile.TemporaryFile(dir=log().parent) as err:
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True)
            try:
                status = process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise EvaluationFailed(f"timed out after {self._timeout:g} s") from None
            finally:
                if process.poll() is None:
                    _kill(process)
                printed, logged = _tail(out), _tail(err)
                out.write(b"\n--- standard error ---\n" if logged else b"")
                err.seek(0)
                shutil.copyfileobj(err, out)
        if status:
            last_line = (logged.strip() or printed.strip()).rpartition("\n")[2]
            raise EvaluationFailed(f"exit status {status}: {last_line[-200:]}".rstrip(": "))
        return read_score(printed, logged, self._key)


class Function:
    def __init__(self, function: Callable[[Any], Any], key: str | None, identity: str | None = None) -> None:
        self._function, self._key = function, key
        self.identity: object = (identity, key)

    def score(self, candidate: object, log: Callable[[], Path]) -> Reading:
        try:
            result = self._function(candidate)
            if not isinstance(result, Mapping):
                return Reading(float(result))
            if self._key is not None and (value := field(result, self._key)) is not None:
                return Reading(float(value))
        except Exception as error:
            raise EvaluationFailed(f"{type(error).__name__}: {error}") from error
        raise UnclearScore(f"it returned a dict of {listing(result)}. Name the score with {option('score', 'KEY')}")


@contextmanager
def imported(reference: str) -> Iterator[Callable[[Any], Any]]:
    """The function that `FILE.py:NAME` names. As for a script, the file can import its neighbours."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().absolute()
    spec = importlib.util.spec_from_file_location("emacli_evaluation", path)
    if not path.is_file() or not spec or not spec.loader:
        raise UsageError(f"{option('eval_function', reference)}: expected an existing FILE.py:NAME")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        with redirect_stdout(sys.stderr):  # standard output may be JSON
            try:
                spec.loader.exec_module(module)
            except (Exception, SystemExit) as error:
                raise EmacliError(f"{file}: importing it failed: {type(error).__name__}: {error}") from error
            if not callable(function := getattr(module, name, None)):
                raise UsageError(f"{option('eval_function', reference)}: the file has no function '{name}'")
            yield function
    finally:
        sys.path.remove(str(path.parent))
        sys.modules.pop(spec.name, None)


def _split(command: str) -> list[str]:
    try:
        words = shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
    except ValueError as error:
        raise UsageError(f"{option('evaluate')}: {error}") from None
    if "{}" not in command:
        raise UsageError(
            f"{option('evaluate')} needs {{}} where the candidate's path goes, as in 'python eval.py {{}}'"
        )
    if {"|", "&&", "||", ";", ">", "2>&1"} & set(words) or re.match(r"\w+=", words[0]):
        raise UsageError(
            f"{option('evaluate')} runs without a shell. For pipes or variables, use: sh -c 'eval.sh \"$1\" | tail' "
            "sh {}"
        )
    if shutil.which(words[0]) is None:
        raise UsageError(f"{option('evaluate')}: the program '{words[0]}' was not found")
    return words


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL))
    return file.read().decode(errors="replace")
