// Who is at the page. Another person gets a page that is loaded afresh, with nothing kept, before anything is sent.

import { sessionLink, takeToken, tokenIn } from "./address.js";
import { byId, setText } from "./dom.js";
import { dropOrphanFiles, dropOwnFiles } from "./files.js";
import { confirmed } from "./notices.js";
import { forgetAll, holdsWork, recall, remember } from "./storage.js";

const UNSENT_WORK = "This tab has unsent work, which is discarded if someone else signs in.";

export function signIn(connection, onEnter) {
  function use(token) {
    remember("token", token);
    if (token === recall("accepted")) enter();
    else leave();
    connection.connect(token);
  }

  function enter() {
    const wasOutside = byId("app").hidden;
    byId("signin").hidden = true;
    byId("app").hidden = false;
    setText(byId("user"), (byId("user").title = recall("person").name));
    if (wasOutside) onEnter();
  }

  function leave() {
    document.querySelector("dialog[open]")?.close("");
    byId("app").hidden = true;
    byId("announcer").textContent = "";
    document.title = "Tercet";
  }

  function ask(reason) {
    leave();
    byId("signin").hidden = false;
    setText(byId("signin-error"), reason);
    setText(byId("signin-note"), holdsWork() ? UNSENT_WORK : "");
    byId("token").focus();
  }

  function refuse(reason) {
    remember("token", undefined);
    remember("accepted", undefined);
    ask(reason);
  }

  async function startAfresh(kept) {
    leave();
    forgetAll(kept);
    await dropOwnFiles();
    history.replaceState(null, "", sessionLink(null));
    location.reload();
  }

  connection.admits = ({ user }) => {
    const person = user ? { name: user.id } : { name: "Operator", isOperator: true };
    const isAnother = JSON.stringify(recall("person") ?? person) !== JSON.stringify(person);
    if (isAnother) {
      startAfresh({ token: recall("token") });
      return false;
    }
    remember("person", person);
    remember("accepted", recall("token"));
    enter();
    return true;
  };
  connection.addEventListener("state", () => {
    if (connection.state === "offline" && byId("app").hidden) ask("The server cannot be reached. Trying again…");
    if (connection.state === "unauthorized") refuse("The server did not accept that token. It may have expired.");
    if (connection.state === "forbidden")
      refuse(
        `The token is wrong or another tenant's, or ${location.origin} is not among the server's allowed origins.`,
      );
  });
  byId("signin-form").onsubmit = (event) => {
    event.preventDefault();
    const token = tokenIn(byId("token").value);
    byId("token").value = "";
    use(token);
  };
  byId("sign-out").onclick = async () => {
    if (!holdsWork() || (await confirmed(byId("sign-out-dialog")))) startAfresh();
  };
  addEventListener("hashchange", () => {
    const token = takeToken();
    if (token) use(token);
  });

  const token = takeToken() ?? recall("token");
  if (token) use(token);
  else ask("");
  dropOrphanFiles();
}
