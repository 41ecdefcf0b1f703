"""Stops every task of one node while the clock goes on, as SIGSTOP does to a process."""

from contextlib import contextmanager

import trio

from simulation.cluster.world import running_on


@contextmanager
def frozen(node):
    """Each of the node's tasks stops at its next `await`, and goes on when the block ends."""
    freezer = _Freezer(node, trio.lowlevel.current_task()._runner.runq)
    trio.lowlevel.add_instrument(freezer)
    try:
        yield
    finally:
        trio.lowlevel.remove_instrument(freezer)
        freezer.thaw()


class _Freezer(trio.abc.Instrument):
    """Trio has no way to suspend a task, so this takes them out of its queue as they become ready."""

    def __init__(self, node, queue):
        self._node, self._queue, self._held = node, queue, []
        for task in list(queue):
            self.task_scheduled(task)

    def task_scheduled(self, task):
        if task.context.get(running_on) is self._node:
            self._queue.remove(task)
            self._held.append(task)

    def thaw(self):
        self._queue.extend(self._held)
