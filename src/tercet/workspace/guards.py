"""The paths that ask unless a rule names them: those that hold credentials, and those that make programs run."""

import re

_CREDENTIALS = re.compile(
    r"""
    (?<=/) (?:
        \.ssh | \.aws | \.azure | \.gnupg | \.kube | \.oci | \.password-store | \.mozilla | \.terraform\.d
        | \.config/(?:gcloud|gh|glab-cli|hub|op|rclone|doctl|google-chrome|chromium)
        | \.local/share/keyrings | library/keychains
        | [._]netrc | \.npmrc | \.pypirc | \.git-credentials | \.pgpass | \.my\.cnf | \.vault-token | \.htpasswd
        | \.s3cfg | \.boto | \.dockercfg | \.docker/config\.json | \.m2/settings\.xml | \.gradle/gradle\.properties
        | \.(?:cargo|gem|config/git)/credentials(?:\.toml)? | huggingface/(?:token|stored_tokens)
        | \.?credentials\.json | \.codex/auth\.json | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)?
        | \.\w+_history | \.(?:bashrc|bash_profile|bash_login|profile|zshrc|zshenv|zprofile) | \.config/fish
    ) (?=/|\Z)
    | \.(?:pem|key|p12|pfx|jks|keystore|tfstate(?:\.backup)?) \Z
    | (?<=\d/) environ \Z
    """,
    re.VERBOSE,
)
_ENVIRONMENT = re.compile(r"(?:\.env|/\.env(?:rc|[._-])[^/]*)(?<!\.example)(?<!\.sample)(?<!\.template)\Z")
_CONTROLS = re.compile(
    r"(?<=/)(?:\.git|\.hg|\.jj|\.gitconfig|tercet\.toml|\.config/(?:git|systemd|autostart)|launchagents)(?=/|\Z)"
)


def credentials_in(path: str, *, is_directory: bool) -> list[str]:
    """The parts of an absolute path which say that it holds credentials, in lower case."""
    is_environment = not is_directory and _ENVIRONMENT.search(path.lower())
    return [*_CREDENTIALS.findall(path.lower()), *[".env"] * bool(is_environment)]


def controls_in(path: str) -> list[str]:
    """The parts which say that changing it changes the rules, or what a harmless command runs."""
    return _CONTROLS.findall(path.lower())
