// The owners, a page at a time: what each has used in the present period, their limits, and the dialog that sets them.

import { budgetMeters, fillBudget, typedBudget, written } from "./budget.js";
import { byId, h, keyed, setText } from "./dom.js";
import { count } from "./format.js";
import { confirmed } from "./notices.js";
import { visible } from "./text.js";

const PAGE_OWNERS = 50;

/** Returns a function that shows the first owners, or the one that it is given. `onChoose` takes a name. */
export function ownersView(connection, onChoose) {
  const show = keyed(byId("owners"), row, (account) => account.owner);
  let asked = {};
  let nextCursor;

  async function load(params) {
    asked = params;
    const page = await connection.call("owner.list", { ...params, limit: PAGE_OWNERS }).catch((error) => ({ error }));
    if (params !== asked) return;
    const { owners = [], error } = page;
    nextCursor = page.cursor;
    show(owners);
    const note = owners.length ? "" : "No owner has usage or limits yet. Give a name above to set some.";
    setText(byId("no-owners"), error ? `Could not list the owners. ${error.message}` : note);
    byId("first-owners").hidden = !params.cursor;
    byId("next-owners").hidden = !nextCursor;
  }

  async function turnTo(cursor) {
    await load({ cursor });
    byId("owners").querySelector("button")?.focus();
  }

  function row({ owner }) {
    let account;
    const [about, meters] = [h("p.hint"), h("div.budget")];
    const showMeters = budgetMeters(meters);
    const name = h("button.quiet.owner", { title: "Chart this owner alone", onclick: () => onChoose(owner) }, [
      h("bdi.name", null, visible(owner)),
    ]);
    const onclick = async () => (await changeLimits(connection, account)) && load({ ...asked });
    const change = h("button", { onclick, ariaLabel: `Change the limits of ${owner}` }, "Change limits");
    const update = (latest) => {
      account = latest;
      setText(about, summary(account));
      showMeters({ budget: account.limits?.budget, spent: account.spent });
    };
    return { node: h("li", null, name, change, about, meters), update };
  }

  byId("first-owners").onclick = () => turnTo(undefined);
  byId("next-owners").onclick = () => turnTo(nextCursor);
  return (owner) => load({ owner });
}

function summary({ limits, is_default, spent: { cost = 0, tokens = 0, steps = 0 } }) {
  const { per, budget, prompts_per_minute: rate } = limits ?? {};
  const used = [Number(cost) && `cost ${written("cost", cost)}`, count(tokens, "token"), count(steps, "step")];
  const whose = is_default ? "The default limits" : "Limits of their own";
  const kind = budget || rate !== undefined ? whose : "No limits";
  const pace = rate === undefined ? "" : `, with ${count(rate, "prompt")} a minute`;
  return `${per === "day" ? "Today" : "This month"}: ${used.filter(Boolean).join(", ")}. ${kind}${pace}.`;
}

/** Returns whether they were changed. After a refusal the dialog opens again, with what was typed. */
async function changeLimits(connection, { owner, limits, is_default }) {
  const dialog = byId("limits-dialog");
  setText(byId("limits-owner"), owner);
  setText(byId("limits-error"), "");
  fillBudget("limits", limits?.budget);
  byId("limits-per").value = limits?.per ?? "month";
  byId("limits-rate").value = limits?.prompts_per_minute ?? "";
  byId("limits-reset").hidden = is_default;
  while ((await confirmed(dialog)) || dialog.returnValue === "reset") {
    try {
      await connection.call("owner.set_limits", { owner, ...(dialog.returnValue === "yes" && typedLimits()) });
      return true;
    } catch (error) {
      setText(byId("limits-error"), `Could not save them. ${error.message}`);
      if (byId("app").hidden) break;
    }
  }
  return false;
}

function typedLimits() {
  const budget = typedBudget("limits");
  const rate = byId("limits-rate").value;
  return {
    budget: Object.keys(budget).length ? budget : undefined,
    per: byId("limits-per").value,
    prompts_per_minute: rate ? +rate : undefined,
  };
}
