"""Set-up that is the same in every run, done once for all of them."""

import functools
import sqlite3
from unittest import mock

from tercet.actors.storage import migrations
from tercet.tools.parameters import Parameters

_signatures = {}


@functools.cache
def empty_store():
    """A database that has had every migration, to be copied."""
    connection = sqlite3.connect(":memory:", isolation_level=None)
    for id in migrations.MIGRATIONS:
        migrations.apply(connection, "sqlite", id)
    return connection


def schema_copied():
    """For the scratch database into which the store's check replays logs."""
    store, last = empty_store(), list(migrations.MIGRATIONS)[-1]

    def apply(connection, dialect, id):
        if id == last:
            store.backup(connection)

    return mock.patch.object(migrations, "apply", apply)


def signatures_remembered():
    """Each run makes its tools anew, from the same definitions."""

    def read(function, name):
        if (key := (function.__code__, name)) not in _signatures:
            _signatures[key] = Parameters(function, name)
        return _signatures[key]

    return mock.patch("tercet.tools.function.Parameters", read)
