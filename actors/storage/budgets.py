"""Which budgets a session draws on, and their rows in `account`.

A session that has a budget, or whose agent has, holds an account under the id of its log. Its descendants find it by
their parents, so a budget that is given later reaches them too. A fork names the accounts that its source drew on.

A row is opened when it is first needed, from what the tree has spent by then. So it does not matter whether that
was under no budget, in another store, or under the shares that release 0.2 lent.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from attrs import define

from tercet.actors.session.machine import sends
from tercet.actors.session.machine.state import NO_SPEND, Head
from tercet.actors.storage import queries
from tercet.actors.storage.engines.database import Sql, insert, or_update, select_in
from tercet.schema import codec
from tercet.schema.money import Budget, Spend

_COLUMNS = "session_id, agent, budget, spent"


@define
class Account:
    """`budget` is the limit as it was last seen, and `agent` says whose it was if it was not the session's own."""

    session_id: str | None
    agent: str | None
    budget: Budget
    spent: Spend


class Budgets:
    """Reads for one transaction. `known` are states that are at least as new as their rows."""

    def __init__(self, sql: Sql, of_agents: Mapping[str, Budget | None], *known: Mapping[str, Head]) -> None:
        self._sql, self._of_agents, self._known = sql, of_agents, known
        self._heads: dict[str, Head | None] = {}
        self._open: dict[str, bool] = {}

    def above(self, state: Head) -> dict[str, Head | None]:
        """The ids of its accounts, nearest first, each with its holder if that tells the limit."""
        found: dict[str, Head | None] = {}
        for head in self._lineage(state):
            if shared := [id for id in head.accounts if self._is_open(id)]:
                found |= {id: found.get(id) for id in shared}
            elif head.budget or self._of_agents.get(head.agent):
                found[head.log_id] = head
            elif head.agent not in self._of_agents and self._is_open(head.log_id):
                found[head.log_id] = None  # Another node knows that agent.
        return found

    def read_ancestors(self, heads: Iterable[Head]) -> None:
        """Spares `above` a query for each session."""
        while ids := [*{each.parent_id for each in heads if each.parent_id and not self._has(each.parent_id)}]:
            self._heads |= dict.fromkeys(ids) | (found := queries.heads(self._sql, ids))
            heads = found.values()

    def accounts(self, holders: Mapping[str, Head | None]) -> dict[str, Account]:
        """As they are now, or would be if they were opened now."""
        rows = select_in(self._sql, f"SELECT id, {_COLUMNS} FROM account WHERE id IN ({{keys}})", list(holders))
        found = {
            id: Account(session_id, agent, codec.decode(budget, Budget), codec.decode(spent, Spend))
            for id, session_id, agent, budget, spent in rows
        }
        for id, holder in holders.items():
            if holder and id not in found:
                found[id] = Account(holder.id, *self.limit_of(holder), self._spent_in_tree(holder))
            elif holder:  # It may have been without a budget for a while.
                found[id].spent = found[id].spent.at_least(holder.total_spend)
        return found

    def limit_of(self, holder: Head) -> tuple[str | None, Budget]:
        """With the name of the agent, if it is the agent's."""
        return (None, holder.budget) if holder.budget else (holder.agent, self._of_agents.get(holder.agent) or Budget())

    def limit(self, account: Account, holder: Head | None) -> Budget:
        if holder:
            return self.limit_of(holder)[1]
        return self._of_agents.get(account.agent or "", account.budget) or Budget()

    def _lineage(self, state: Head) -> Iterator[Head]:
        head: Head | None = state
        while head:
            yield head
            parent = self._head(head.parent_id) if head.parent_id else None
            # An imported log may name any parent. Its depth keeps it from making a circle.
            head = parent if parent and parent.log_id == head.parent_log_id and parent.depth < head.depth else None

    def _has(self, session_id: str) -> bool:
        return any(session_id in each for each in (*self._known, self._heads))

    def _head(self, session_id: str) -> Head | None:
        if not self._has(session_id):
            self._heads[session_id] = queries.heads(self._sql, [session_id]).get(session_id)
        return next(each[session_id] for each in (*self._known, self._heads) if session_id in each)

    def _is_open(self, id: str) -> bool:
        if id not in self._open:
            self._open[id] = bool(list(self._sql.execute("SELECT 1 FROM account WHERE id = ?", (id,))))
        return self._open[id]

    def _spent_in_tree(self, head: Head) -> Spend:
        """With what its children have yet to report, and the reports that are on their way."""
        if not (head.requests or head.message_seq):
            return head.total_spend
        total, statement = head.total_spend, "SELECT data FROM send WHERE session_id = ? AND kind = 'ChildReport'"
        for (data,) in list(self._sql.execute(statement, (head.id,))):
            with queries.reading(head.id):
                report = codec.decode(data, sends.ChildReport)
            total += (report.parent_log_id == head.log_id and report.charge) or NO_SPEND
        statement = "SELECT id FROM session WHERE parent_id = ? AND status NOT IN ('idle', 'failed')"
        for child in map(self._head, [id for (id,) in self._sql.execute(statement, (head.id,))]):
            if child and child.parent_log_id == head.log_id and child.depth > head.depth:
                total += self._spent_in_tree(child) - child.reported_spend
        return total


def nearest(sql: Sql, head: Head, of_agents: Mapping[str, Budget | None]) -> tuple[Budget | None, Spend]:
    """The nearest budget that a session draws on, and what all have spent of it. With none, its tree's spending."""
    budgets = Budgets(sql, of_agents)
    for id, holder in budgets.above(head).items():
        if account := budgets.accounts({id: holder}).get(id):
            return budgets.limit(account, holder), account.spent
    return None, head.total_spend


def write(sql: Sql, accounts: Mapping[str, Account]) -> None:
    rows = [
        (id, each.session_id, each.agent, codec.encode(each.budget), codec.encode(each.spent))
        for id, each in sorted(accounts.items())
    ]
    insert(sql, f"INSERT INTO account (id, {_COLUMNS})", rows, or_update("id", _COLUMNS))


def share(sql: Sql, ids: Sequence[str]) -> None:
    """Has accounts outlast their holders, for the forks that draw on them."""
    select_in(sql, "UPDATE account SET is_shared = 1 WHERE id IN ({keys})", ids)


def close(sql: Sql, session_id: str) -> None:
    sql.execute("DELETE FROM account WHERE session_id = ? AND is_shared = 0", (session_id,))
    sql.execute("UPDATE account SET session_id = NULL WHERE session_id = ?", (session_id,))
