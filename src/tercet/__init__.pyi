# The public names. `__init__.py` reads this file, and loads each on its first use.

from . import actors as actors
from . import blocking as blocking
from . import supervision as supervision
from . import testing as testing
from .actors.storage.engines.database import Sql, SqlDriver
from .agents.agent import Agent
from .agents.hooks import StepContext
from .context.builtin import builtin_context
from .context.skills import skills
from .context.source import ContextScope, ContextSource
from .gateway.client.client import Client, connect
from .gateway.server.asgi import AsgiGateway
from .gateway.server.serve import Gateway, open_gateway, serve
from .models.fallback import Fallback
from .models.model import Answer, Call, Model, ModelError, ModelRequest
from .models.provided import model
from .models.resolver import ModelSettings
from .runtime.runtime import Runtime, open_runtime, run_runtime
from .schema.api import Sessions
from .schema.approvals import Grant, Preview
from .schema.codec import to_json
from .schema.errors import (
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
from .schema.feed import Notice
from .schema.history import Match, Restoration, Skipped
from .schema.keyed_state import KeyedState
from .schema.maintenance import Imported
from .schema.messages import Failure, FilePart, ImagePart, Message, ReasoningPart, TextPart, ToolPart, Usage
from .schema.money import Budget, Price
from .schema.owners import DailyUsage, OwnerLimits
from .schema.session_handle import SessionHandle
from .schema.updates import Delta, Progress
from .schema.values import (
    ActorStatistics,
    Children,
    Event,
    EventPage,
    MessagePage,
    Outcome,
    OutputPage,
    PendingInput,
    PermissionRequest,
    Receipt,
    Schedule,
    Session,
    SessionPage,
    StateEntry,
    User,
    Wait,
)
from .tools.builtin import builtin_tools
from .tools.function import tool
from .tools.mcp.server import McpServer
from .tools.tool import ToolContext, ToolError
from .workspace.sandbox.settings import Sandbox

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
    "DailyUsage",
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
    "OwnerLimits",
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
