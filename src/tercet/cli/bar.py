"""How far a session's children have got, as one line."""

from decimal import Decimal

from tercet.schema.values import Session

WIDTH = 20


class Bar:
    """It counts from when the session was last seen with no child at work."""

    def __init__(self) -> None:
        self._completed = self._failed = 0

    def of(self, session: Session) -> str | None:
        """`None` unless there are several children, and some have yet to end."""
        children = session.children
        if not (left := children.queued + children.running):
            self._completed, self._failed = children.completed, children.failed
            return None
        failed = children.failed - self._failed
        done = children.completed - self._completed + failed
        if (total := done + left) == 1:
            return None
        parts = [f"{'█' * (WIDTH * done // total):░<{WIDTH}} {done:,}/{total:,}"]
        if failed:
            parts.append(f"{failed:,} failed")
        if session.total_cost:
            parts.append(f"cost {session.total_cost:,.{2 if session.total_cost >= Decimal('0.1') else 4}f}")
        elif tokens := session.total_usage.input_tokens + session.total_usage.output_tokens:
            parts.append(f"{tokens:,} tokens")
        return " · ".join(parts)
