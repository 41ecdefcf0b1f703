"""Supervisors, which start actors in order, restart them when they crash and stop them in reverse."""

from tercet.supervision.keyed_supervisor import KeyedSupervisor
from tercet.supervision.restarts import RestartPolicy, TooManyRestarts
from tercet.supervision.supervisor import Supervisor

__all__ = ["KeyedSupervisor", "RestartPolicy", "Supervisor", "TooManyRestarts"]
