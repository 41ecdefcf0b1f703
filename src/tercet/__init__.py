"""Tercet: an actor runtime on Trio for durable LLM agent sessions, for Trio, asyncio and blocking code.

Names load on first use, so that a client does not import the stores, nor an embedded runtime the gateway.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tercet.actors.storage.engines.database import Sql, SqlDriver
    from tercet.agents.agent import Agent
    from tercet.agents.hooks import StepContext
    from tercet.context.builtin import builtin_context
    from tercet.context.skills import skills
    from tercet.context.source import ContextScope, ContextSource
    from tercet.gateway.client.client import Client, connect
    from tercet.gateway.server.asgi import AsgiGateway
    from tercet.gateway.server.serve import Gateway, open_gateway, serve
    from tercet.models.fallback import Fallback
    from tercet.models.model import Answer, Call, Model, ModelError, ModelRequest
    from tercet.models.provided import model
    from tercet.models.resolver import ModelSettings
    from tercet.runtime.runtime import Runtime, open_runtime, run_runtime
    from tercet.schema.api import SessionHandle, Sessions
    from tercet.schema.codec import to_json
    from tercet.schema.errors import (
        Conflict,
        EffectUnknown,
        Forbidden,
        Interrupted,
        InvalidParams,
        LimitExceeded,
        NotFound,
        TercetError,
        Unavailable,
        WaitEnded,
    )
    from tercet.schema.feed import Notice
    from tercet.schema.keyed_state import KeyedState
    from tercet.schema.maintenance import Imported
    from tercet.schema.messages import Failure, FilePart, ImagePart, Message, ReasoningPart, TextPart, ToolPart, Usage
    from tercet.schema.money import Budget, Price
    from tercet.schema.values import (
        ActorStatistics,
        Children,
        Delta,
        Event,
        EventPage,
        Grant,
        Match,
        MessagePage,
        Outcome,
        OutputPage,
        PendingInput,
        PermissionRequest,
        Preview,
        Progress,
        Receipt,
        Restoration,
        Schedule,
        Session,
        SessionPage,
        Skipped,
        StateEntry,
        User,
        Wait,
    )
    from tercet.tools.builtin import builtin_tools
    from tercet.tools.function import tool
    from tercet.tools.mcp.server import McpServer
    from tercet.tools.tool import ToolContext, ToolError
    from tercet.workspace.sandbox.settings import Sandbox

_HOMES = {
    "actors.storage.engines.database": "Sql SqlDriver",
    "agents.agent": "Agent",
    "agents.hooks": "StepContext",
    "context.builtin": "builtin_context",
    "context.skills": "skills",
    "context.source": "ContextScope ContextSource",
    "gateway.client.client": "Client connect",
    "gateway.server.asgi": "AsgiGateway",
    "gateway.server.serve": "Gateway open_gateway serve",
    "models.fallback": "Fallback",
    "models.model": "Answer Call Model ModelError ModelRequest",
    "models.provided": "model",
    "models.resolver": "ModelSettings",
    "runtime.runtime": "Runtime open_runtime run_runtime",
    "schema.api": "SessionHandle Sessions",
    "schema.codec": "to_json",
    "schema.errors": "Conflict EffectUnknown Forbidden Interrupted InvalidParams LimitExceeded NotFound TercetError "
    "Unavailable WaitEnded",
    "schema.feed": "Notice",
    "schema.keyed_state": "KeyedState",
    "schema.maintenance": "Imported",
    "schema.messages": "Failure FilePart ImagePart Message ReasoningPart TextPart ToolPart Usage",
    "schema.money": "Budget Price",
    "schema.values": "ActorStatistics Children Delta Event EventPage Grant Match MessagePage Outcome OutputPage "
    "PendingInput PermissionRequest Preview Progress Receipt Restoration Schedule Session SessionPage Skipped "
    "StateEntry User Wait",
    "tools.builtin": "builtin_tools",
    "tools.function": "tool",
    "tools.mcp.server": "McpServer",
    "tools.tool": "ToolContext ToolError",
    "workspace.sandbox.settings": "Sandbox",
}

__all__ = [
    "ActorStatistics",
    "Agent",
    "Answer",
    "AsgiGateway",
    "Budget",
    "Call",
    "Children",
    "Client",
    "Conflict",
    "ContextScope",
    "ContextSource",
    "Delta",
    "EffectUnknown",
    "Event",
    "EventPage",
    "Failure",
    "Fallback",
    "FilePart",
    "Forbidden",
    "Gateway",
    "Grant",
    "ImagePart",
    "Imported",
    "Interrupted",
    "InvalidParams",
    "KeyedState",
    "LimitExceeded",
    "Match",
    "McpServer",
    "Message",
    "MessagePage",
    "Model",
    "ModelError",
    "ModelRequest",
    "ModelSettings",
    "NotFound",
    "Notice",
    "Outcome",
    "OutputPage",
    "PendingInput",
    "PermissionRequest",
    "Preview",
    "Price",
    "Progress",
    "ReasoningPart",
    "Receipt",
    "Restoration",
    "Runtime",
    "Sandbox",
    "Schedule",
    "Session",
    "SessionHandle",
    "SessionPage",
    "Sessions",
    "Skipped",
    "Sql",
    "SqlDriver",
    "StateEntry",
    "StepContext",
    "TercetError",
    "TextPart",
    "ToolContext",
    "ToolError",
    "ToolPart",
    "Unavailable",
    "Usage",
    "User",
    "Wait",
    "WaitEnded",
    "builtin_context",
    "builtin_tools",
    "connect",
    "model",
    "open_gateway",
    "open_runtime",
    "run_runtime",
    "serve",
    "skills",
    "to_json",
    "tool",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("actors", "blocking", "supervision", "testing"):
            return importlib.import_module(f"tercet.{name}")
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"tercet.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'tercet' has no attribute {name!r}")

    def __dir__():
        return __all__
