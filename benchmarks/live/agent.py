"""The agent that `tercet serve` runs."""

import tercet
from benchmarks.probes.agent import perform

agent = tercet.Agent(tools=[perform])
