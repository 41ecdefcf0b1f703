"""The accounts, in one transaction. It reserves for the requests that start in it, and settles those that end.

An account is a session's budget (`budgets.py`) or an owner's (`owners.py`). Each open request has a row in
`reservation` for each account above it. An account is locked before it is read, so nodes take turns at it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tercet.actors.session.machine.budget import Balance
from tercet.actors.session.machine.commands import PartialOutput
from tercet.actors.session.machine.fold import Change
from tercet.actors.session.machine.state import NO_SPEND, Head
from tercet.actors.storage import budgets, owners, usage
from tercet.actors.storage.engines.database import Sql, insert, select_in
from tercet.schema.money import Budget, Spend
from tercet.schema.owners import OwnerLimits

if TYPE_CHECKING:
    from tercet.actors.storage.placement import Placement

UNLIMITED = Budget()
_RESERVE = f"INSERT INTO reservation (account_id, session_id, tokens, {', '.join(usage.COSTS)})"
_RESERVED = (
    f"SELECT account_id, count(*), {usage.sums(('tokens', *usage.COSTS))} FROM reservation "
    "WHERE account_id IN ({keys}) GROUP BY account_id"
)
_HELD = (
    f"SELECT session_id, account_id, tokens, {', '.join(usage.COSTS)} FROM reservation WHERE session_id IN ({{keys}})"
)


class Accounts:
    """`states` and `charges` are the batch's own: its sessions as they were last kept, and what they were charged."""

    def __init__(
        self, sql: Sql, now: str, placement: "Placement", states: Mapping[str, Head], charges: Sequence[usage.Charged]
    ) -> None:
        self._sql, self._now, self._placement, self._states, self._charges = sql, now, placement, states, charges
        self._budgets = budgets.Budgets(sql, placement.agent_budgets, states, placement.copies.current)
        self._locked: set[str] = set()
        self._rows: dict[str, budgets.Account] = {}
        self._changed: dict[str, budgets.Account] = {}
        self._limits: dict[str, OwnerLimits | None] = {}
        self._owners_spent: dict[str, Spend] = {}
        self._reserved: dict[str, Spend] = {}
        """By account. It counts a step for each request."""
        self._held: dict[str, dict[str, Spend]] = {}
        """By session and account."""
        self.freed: set[str] = set()
        """The accounts that may have more room than before."""

    def load(self, states: Sequence[Head]) -> None:
        """Locks and reads all that is above some sessions. One call takes its locks in the order of every other."""
        self._budgets.read_ancestors(states)
        holders: dict[str, Head | None] = {}
        for state in states:
            holders |= {id: holder or holders.get(id) for id, holder in self._budgets.above(state).items()}
        limits = self._limits_of({state.owned_by for state in states if state.owned_by})
        self._lock([*holders, *map(owners.account_of, limits)])
        if unread := {id: holder for id, holder in holders.items() if id not in self._rows}:
            self._rows |= self._budgets.accounts(unread)
        if capped := {name: each for name, each in limits.items() if each.budget and name not in self._owners_spent}:
            self._owners_spent |= owners.spent(self._sql, capped, self._now)
        if ids := [*unread, *map(owners.account_of, capped)]:
            self._reserved |= dict.fromkeys(ids, NO_SPEND)
            for id, count, tokens, *cost in select_in(self._sql, _RESERVED, ids):
                self._reserved[id] = Spend(usage.join_cost(cost), int(tokens), count)
        if ids := [state.id for state in states if state.reserved and state.id not in self._held]:
            self._held |= {id: {} for id in ids}
            for session_id, id, tokens, *cost in select_in(self._sql, _HELD, ids):
                self._held[session_id][id] = Spend(usage.join_cost(cost), tokens, 1)

    def balances(self, state: Head) -> list[Balance]:
        """`state` may have ended a request since it was last kept."""
        before, found = self._states[state.id], []
        unposted = state.own_spend - before.own_spend
        for id, (account, holder) in self._above(before).items():
            if (limit := self._budgets.limit(account, holder)) != UNLIMITED:
                found.append(self._balance(state, id, limit, account.spent + unposted))
        limits = self._limits.get(owner := state.owned_by or "")
        if limits and limits.budget and limits.budget != UNLIMITED:
            id = owners.account_of(owner)
            # The ledger counts a step at its end, and no step is ever given back.
            spent = self._owners_spent[owner] + unposted + Spend(steps=self._reserved[id].steps)
            for _, _, used, cost in [each for each in self._charges if each[0] == owner]:
                spent += Spend(cost or NO_SPEND.cost, used.input_tokens + used.output_tokens, 1)
            found.append(self._balance(state, id, limits.budget, spent, limits))
        return found

    def used_so_far(self, state: Head) -> PartialOutput | None:
        return self._placement.used_so_far(state)

    def follow(self, change: Change) -> None:
        """Posts a change that is about to be kept."""
        state = change.state
        if (before := self._states.get(state.id)) is None:
            return
        has_spent = state.requests != before.requests or bool(change.charges)
        if has_spent and (above := self._above(before, with_owner=False)):
            spent = state.own_spend - before.own_spend
            for id, (account, _) in above.items():
                account.spent, self._changed[id] = account.spent + spent, account
        if state.reserved is not before.reserved:
            above = self._above(before)
            self._release(state.id)
            if state.reserved:
                self._reserve(state, [*above], Spend(state.reserved.cost, state.reserved.tokens, 1))
        is_new_limit = (state.budget, state.agent) != (before.budget, before.agent)
        if is_new_limit:
            self.freed.update(self._budgets.above(before), [state.log_id])
        # A child may run on a node that does not know its parent's agent, and there the row tells the limit.
        if is_new_limit or has_spent or state.children is not before.children:
            self._note_limit(state)

    def count_prompt(self, change: Change) -> None:
        """Raises `LimitExceeded` if its owner has sent too many."""
        owner = change.state.owned_by
        if owner and (limits := self._limits_of([owner]).get(owner)) and limits.prompts_per_minute is not None:
            self._lock([owners.account_of(owner)])
            owners.count_prompt(self._sql, owner, limits.prompts_per_minute, change.events[-1][1], self._now)

    def set_limits(self, owner: str, limits: OwnerLimits | None) -> None:
        owners.set_limits(self._sql, owner, limits)
        self._limits.pop(owner, None)
        self._owners_spent.pop(owner, None)
        self.freed.add(owners.account_of(owner))

    def share(self, state: Head) -> tuple[str, ...]:
        """Opens the sessions' accounts that it draws on, for a fork to draw on too."""
        above = self._above(state, with_owner=False)
        self._changed |= {id: account for id, (account, _) in above.items()}
        self._note_limit(state)
        self.write()
        budgets.share(self._sql, list(above))
        return tuple(above)

    def close(self, session_id: str) -> None:
        """For a session that is deleted. It has a request open only if it was damaged."""
        self.write()
        budgets.close(self._sql, session_id)
        self._sql.execute("DELETE FROM reservation WHERE session_id = ?", (session_id,))
        self._rows = {id: each for id, each in self._rows.items() if each.session_id != session_id}

    def write(self) -> None:
        budgets.write(self._sql, self._changed)
        self._changed = {}

    def _above(self, state: Head, *, with_owner: bool = True) -> dict[str, tuple[budgets.Account, Head | None]]:
        if (above := self._budgets.above(state)) or with_owner:
            self.load([state])
        return {id: (self._rows[id], holder) for id, holder in above.items() if id in self._rows}

    def _balance(self, state: Head, id: str, limit: Budget, spent: Spend, of: OwnerLimits | None = None) -> Balance:
        others = self._reserved[id] - self._held.get(state.id, {}).get(id, NO_SPEND)
        if state.reserved:  # A summary in the middle of a step. That step's reservation will not end first.
            spent += Spend(state.reserved.cost, state.reserved.tokens)
        return Balance(id, limit, spent, Spend(others.cost, others.tokens), of.per if of else None)

    def _reserve(self, state: Head, ids: list[str], amount: Spend) -> None:
        if state.owned_by and state.owned_by in self._owners_spent:
            ids.append(owners.account_of(state.owned_by))
        self._held[state.id] = dict.fromkeys(ids, amount)
        for id in ids:
            self._reserved[id] += amount
        rows = [(id, state.id, amount.tokens, *usage.split_cost(amount.cost)) for id in ids]
        insert(self._sql, _RESERVE, rows, "ON CONFLICT DO NOTHING")

    def _release(self, session_id: str) -> None:
        if held := self._held.pop(session_id, None):
            self._sql.execute("DELETE FROM reservation WHERE session_id = ?", (session_id,))
            self.freed.update(held)
            for id in held.keys() & self._reserved.keys():
                self._reserved[id] -= held[id]

    def _note_limit(self, state: Head) -> None:
        """Only a holder's own changes do this, so that no older head of it can take a new limit back."""
        if not (state.budget or self._placement.agent_budgets.get(state.agent)):
            return
        account, holder = self._above(state, with_owner=False).get(state.log_id, (None, None))
        if account and holder:
            account.session_id, (account.agent, account.budget) = state.id, self._budgets.limit_of(holder)
            self._changed[state.log_id] = account

    def _limits_of(self, names: Iterable[str]) -> dict[str, OwnerLimits]:
        """Of those owners who have any."""
        if unread := [name for name in names if name not in self._limits]:
            self._limits |= dict.fromkeys(unread, self._placement.owner_limits) | owners.own_limits(self._sql, unread)
        return {name: limits for name in names if (limits := self._limits[name])}

    def _lock(self, ids: Iterable[str]) -> None:
        if new := set(ids) - self._locked:
            self._placement.lock_accounts(self._sql, new)
            self._locked |= new
