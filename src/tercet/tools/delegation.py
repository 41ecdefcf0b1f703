"""The tool that hands a task to another agent."""

import re

from attrs import evolve, frozen

from tercet.schema.audience import public_failure
from tercet.schema.json import check_text
from tercet.tools.context import AgentLike
from tercet.tools.function import FunctionTool, tool
from tercet.tools.tool import Tool, ToolContext, ToolError


@frozen(eq=False)
class Delegation:
    agent: AgentLike | str

    async def __call__(self, task: str, context: ToolContext) -> str:
        """Hand a task to another agent, and get its answer.

        Args:
            task: All that it needs to know. It sees nothing else of this conversation.
        """
        outcome = await context.run_agent(self.agent, task)
        if outcome.status == "failed":
            why = public_failure(outcome.error).message if outcome.error else "it gave no reason"
            raise ToolError(f"The agent failed: {why}")
        if outcome.status != "completed":
            raise ToolError(f"The agent was {outcome.status} before it answered. It may have done part of the task.")
        note = "" if outcome.reason in (None, "answer") else f"\n[The answer may not be whole: {outcome.reason}.]"
        return (outcome.text or "") + note


def delegating_tool(agent: AgentLike | str, name: str | None, description: str | None) -> Tool:
    agent_name = agent if isinstance(agent, str) else agent.name
    made = tool(
        Delegation(agent), name=re.sub("[^A-Za-z0-9_-]", "_", agent_name)[:64] if name is None else name, durable=True
    )
    if description is None:
        description = f"Hand a task to the agent {agent_name}, and get its answer."
    return evolve(made, spec=evolve(made.spec, description=check_text(description, "description", 2**16)))


def delegate_of(given: object) -> AgentLike | str | None:
    """The agent that a tool hands its tasks to, if it is such a tool."""
    return given.function.agent if isinstance(given, FunctionTool) and isinstance(given.function, Delegation) else None
