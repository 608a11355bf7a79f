"""Sets up tab completion, which Click then provides."""

import os
from pathlib import Path

import click

from emacli.base.errors import EmacliError
from emacli.cli.terminal import line

# Each shell's start-up file in the home folder, and the line that it needs.
SHELLS = {
    "bash": (".bashrc", 'eval "$(_EMACLI_COMPLETE=bash_source emacli)"'),
    "zsh": (".zshrc", 'autoload -Uz compinit && compinit && eval "$(_EMACLI_COMPLETE=zsh_source emacli)"'),
    "fish": (".config/fish/completions/emacli.fish", "_EMACLI_COMPLETE=fish_source emacli | source"),
}


def show_completion(context: click.Context, _option: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        line(_users_shell()[1])
        context.exit()


def install_completion(context: click.Context, _option: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        path, setup = _users_shell()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or setup.encode() not in path.read_bytes():
                with path.open("a") as file:
                    file.write(f"\n{setup}\n")
        except OSError as error:
            raise EmacliError(f"{path}: {error.strerror}. --show-completion prints the line to add") from None
        line(f"Completion is set up in {path}. It works in new terminals.")
        context.exit()


def _users_shell() -> tuple[Path, str]:
    shell = Path(os.environ.get("SHELL", "")).name
    if shell not in SHELLS:
        raise EmacliError(f"$SHELL is '{shell}', but completion needs one of {', '.join(SHELLS)}")
    file, setup = SHELLS[shell]
    return Path.home() / file, setup
