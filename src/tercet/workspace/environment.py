"""The variables that a command gets: this process's own, without its secrets."""

import contextlib
import os
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence

from tercet.schema.errors import InvalidParams

UNATTENDED = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "HGEDITOR", "SVN_EDITOR"), "true"),
    **dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER"), "cat"),
    **dict.fromkeys(("GIT_ASKPASS", "SUDO_ASKPASS", "AWS_PAGER"), ""),
    **dict.fromkeys(("SSH_ASKPASS_REQUIRE", "GCM_INTERACTIVE"), "never"),
    **dict.fromkeys(("PIP_NO_INPUT", "GH_PROMPT_DISABLED"), "1"),
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
}
"""Nobody is there to close an editor or a pager, or to type a password."""
_SHORTEST_EMBEDDED_SECRET = 6
"""A shorter secret, such as the `x` given to a local server, is looked for only as a whole word."""

_is_basic = re.compile(
    r"PATH|USER|LOGNAME|SHELL|TERM|TZ|LANG|LANGUAGE|LC_\w+|VIRTUAL_ENV|CONDA_PREFIX|PYENV_(ROOT|VERSION)|JAVA_HOME|GOROOT"
    r"|RUSTUP_(HOME|TOOLCHAIN)|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)"
).fullmatch
_has_secret_name = re.compile(
    r"(?:TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(?:API|ACCESS|PRIVATE|SECRET)KEY)(?![A-Z])"
    r"|(?<![A-Z])(?:KEYS?|PASS|PAT|AUTH|AUTHORIZATION|BEARER|COOKIE|DSN|JWT|SALT|WEBHOOK)(?![A-Z])"
    r"|_PWD\Z|CONNECTION_?STRING|OTLP\w*_HEADERS|\A(?:OP|BW)_SESSION|\ATERCET_DATABASE\Z",
    re.IGNORECASE,
).search
_only_points_to_one = re.compile(r"\w+_(?:FILE|PATH|DIR|SOCK)|GIT_CONFIG_KEY_\d+").fullmatch
_has_secret_value = re.compile(
    r"://[^/@:\s]*+:[^/@\s]++@|PRIVATE KEY-----|(?i:(?:password|pwd|token|secret|api_?key)=[^\s;&]|\bbearer \S{8})"
    r"|(?<![\w/.-])(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_|AKIA|AIza|eyJ)[\w-]{16}"
).search


def variable_names(given: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, str) and each.isidentifier() for each in given):
        raise InvalidParams('env must be a list of names of variables, such as ["GH_TOKEN"], without their values')
    return tuple(given)


def without_secrets(secrets: Collection[str], hidden: Collection[str], named: Collection[str]) -> dict[str, str]:
    """Leaves out the `hidden` variables, those that look secret, and those that hold a secret, unless `named`."""
    variables = dict(os.environ)
    left_out = {name for name, value in variables.items() if name in hidden or _looks_secret(name, value)}
    copied = (variables[name] for name in left_out if len(variables[name]) >= 2 * _SHORTEST_EMBEDDED_SECRET)
    values = {*filter(None, secrets), *(value for value in copied if not value.startswith("/"))}
    return {
        name: value
        for name, value in variables.items()
        if name in named or not (name in left_out or any(_reveals(value, secret) for secret in values))
    }


def for_sandbox(allowed: Mapping[str, str], named: Collection[str]) -> dict[str, str]:
    """Of the `allowed` variables, the basic ones and those that are `named`."""
    kept = {name: value for name, value in allowed.items() if name in named or _is_basic(name)}
    return {"PATH": os.defpath, **kept, "HOME": os.path.realpath(os.path.expanduser("~")), "TMPDIR": "/tmp"}


def git_identity() -> dict[str, str]:
    """Who commits, which a sandbox cannot learn from its private home. Blocks."""
    identity: dict[str, str] = {}
    for field in ("name", "email"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            asked = ["git", "config", "--global", "--includes", f"user.{field}"]
            value = subprocess.run(asked, capture_output=True, timeout=5, check=True, cwd="/").stdout
            identity |= {f"GIT_{who}_{field.upper()}": os.fsdecode(value).strip() for who in ("AUTHOR", "COMMITTER")}
    return identity


def _looks_secret(name: str, value: str) -> bool:
    is_switch = value.lower() in ("", "0", "1", "true", "false")
    return bool(
        _has_secret_value(value) or (_has_secret_name(name) and not is_switch and not _only_points_to_one(name))
    )


def _reveals(value: str, secret: str) -> bool:
    return secret in value if len(secret) >= _SHORTEST_EMBEDDED_SECRET else secret in value.split()
