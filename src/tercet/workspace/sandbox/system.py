"""What every sandbox may read: the system, and the toolchains on `PATH`. These functions block.

It is a list, because the rest of a machine holds keys and sockets in places that nobody could name in advance.
"""

import contextlib
import functools
import glob
import os
import sys
from collections.abc import Iterator

from tercet.workspace.policy import is_within, relative_to

_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /nix/store /gnu/store"
_SETTINGS = """
    alternatives ld.so.* passwd group nsswitch.conf hosts host.conf resolv.conf gai.conf services protocols localtime
    timezone locale.alias *-release debian_version mime.types terminfo fonts ImageMagick* python3* java* perl php R
    ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates* pki/ca-trust pki/tls/certs pki/tls/cert.pem crypto-policies
"""
_BESIDE_PROGRAMS = """
    bin lib lib64 libexec include pyvenv.cfg version versions plugins pyenv.d rbenv.d installs pkg conda-meta registry
"""
_IN_HOME = ".rustup .pyenv/versions .local/share/uv/python .local/share/mise/installs"
_MAX_LINKS = 500


@functools.lru_cache(maxsize=64)
def readable(search_path: str, home: str, writable: tuple[str, ...]) -> tuple[str, ...]:
    """Nothing in a `writable` place is followed, since a command could have pointed it anywhere."""
    paths = [*_SYSTEM.split(), *(path for name in _SETTINGS.split() for path in glob.glob(f"/etc/{name}"))]
    paths += [sys.base_prefix] * (relative_to(home, sys.base_prefix) is None)
    paths += [os.path.join(home, name) for name in _IN_HOME.split()]
    for folder in (os.path.normpath(each) for each in search_path.split(os.pathsep) if os.path.isabs(each)):
        if not is_within(folder, writable) and not is_within(os.path.realpath(folder), writable):
            paths += [folder] if is_within(folder, _SYSTEM.split()[1:]) else _toolchains(folder, home)
    existing = list(filter(os.path.exists, paths))
    found: list[str] = []
    for path in sorted({*existing, *map(os.path.realpath, existing)}):
        is_too_wide = relative_to(home, path) or path in ("/tmp", "/var", "/run", "/etc")
        if not (is_too_wide or is_within(path, found) or is_within(path, writable)):
            found.append(path)
    return tuple(found)


def _toolchains(folder: str, home: str) -> Iterator[str]:
    """That of a folder of programs, and those that its links lead to, as a virtual environment's do."""
    folders = {folder}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        links = [entry.path for entry in entries if entry.is_symlink()] if folder != "/usr/bin" else []
        for link in links[:_MAX_LINKS]:
            for target in (os.path.normpath(os.path.join(folder, os.readlink(link))), os.path.realpath(link)):
                if os.path.basename(os.path.dirname(target)) == "bin":
                    folders.add(os.path.dirname(target))
                elif os.path.isfile(target) and os.access(target, os.X_OK):
                    yield target
    for each in folders:
        yield each
        prefix, name = os.path.split(each)
        if name in ("bin", "shims") and prefix not in (home, "/"):
            yield from (os.path.join(prefix, name) for name in _BESIDE_PROGRAMS.split())
