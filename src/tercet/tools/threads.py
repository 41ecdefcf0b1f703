"""The threads that users' plain functions run in."""

from tercet.workspace.threads import Threads

tool_threads = Threads("tercet tool", 256)
