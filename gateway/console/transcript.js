// The transcript on the page: a window on a session's items, which follows the end until the reader leaves it.

import { byId, keyed, setText } from "./dom.js";
import { itemView } from "./items.js";
import { attempt, showProblem } from "./notices.js";
import { noteMoves } from "./steady.js";

const PAGE_ITEMS = 100;
const ITEMS_BEFORE_HIT = 20;
const AT_END_PX = 2;
const NEAR_END_PX = 32;

export class Transcript {
  #scroller = byId("scroller");
  #list = byId("transcript");
  #context;
  #follower;
  #nodes = new WeakMap();
  #show = keyed(this.#list, (item) => this.#view(item));
  #session = null;
  /** The window. It counts from the first item that the session opened with, so earlier ones do not shift it. */
  #first = 0;
  #end = Infinity;
  #following = true;
  #top = 0;
  /** The id of the message to go to, once the session is there. */
  #sought = null;

  /** `context` is what the items' views need. */
  constructor(context, follower) {
    this.#context = context;
    this.#follower = follower;
    this.#scroller.addEventListener("scroll", () => this.#scrolled(), { passive: true });
    // What the reader has just opened must not be scrolled away.
    this.#list.addEventListener("toggle", () => this.#setFollowing(this.#gap() <= AT_END_PX), true);
    const sizes = new ResizeObserver(() => this.#settle());
    for (const node of [this.#scroller, byId("related")]) sizes.observe(node);
    byId("earlier").onclick = () => this.#showEarlier();
    byId("later").onclick = () => {
      this.#end += PAGE_ITEMS;
      this.#scroller.focus({ preventScroll: true });
      this.render(this.#session);
    };
    byId("jump").onclick = () => this.#jump();
  }

  render(session) {
    if (session !== this.#session) this.#open(session);
    const { items = [], prepended = 0 } = session ?? {};
    const length = items.length - prepended;
    if (this.#end >= length) this.#end = Infinity;
    if (this.#first >= length || (this.#following && length - this.#first > 2 * PAGE_ITEMS))
      this.#first = Math.max(-prepended, length - PAGE_ITEMS);
    byId("earlier").hidden = !session || (this.#first === -prepended && session.backlog.isEmpty);
    byId("later").hidden = this.#end === Infinity;
    this.#show(items.slice(this.#first + prepended, this.#end + prepended));
    this.#settle();
    if (session && this.#sought) this.#reveal(this.#sought);
  }

  seek(messageId) {
    this.#sought = messageId;
  }

  toEnd() {
    this.#end = Infinity;
    this.#following = true;
    this.render(this.#session);
  }

  #open(session) {
    this.#session = session;
    this.#context = { ...this.#context, session };
    this.#first = Math.max(0, (session?.items.length ?? 0) - PAGE_ITEMS);
    this.#end = Infinity;
    this.#scroller.scrollTop = 0;
    this.#following = true;
  }

  #view(item) {
    const view = itemView(item, this.#context);
    this.#nodes.set(item, view.node);
    return view;
  }

  async #reveal(id) {
    const session = this.#session;
    const find = () => session.items.findIndex((item) => item.id === id);
    this.#sought = null;
    if (session.inputs.has(id)) return;
    while (find() < 0 && !session.backlog.isEmpty) if (!(await this.#readEarlier(session))) return;
    const index = find();
    if (index < 0) return showProblem("That message is no longer in this session.");
    this.#following = false;
    this.#first = Math.max(0, index - ITEMS_BEFORE_HIT) - session.prepended;
    this.#end = this.#first + PAGE_ITEMS;
    this.render(session);
    const node = this.#nodes.get(session.items[index]);
    this.#list.querySelector(".hit")?.classList.remove("hit");
    node.classList.add("hit");
    node.tabIndex = -1;
    node.focus({ preventScroll: true });
    node.scrollIntoView({ block: node.offsetHeight > this.#scroller.clientHeight ? "start" : "center" });
    this.#top = this.#scroller.scrollTop;
    this.#setFollowing(this.#gap() <= AT_END_PX);
  }

  /** Returns whether it was read, and the session is still shown. */
  async #readEarlier(session) {
    const read = () => this.#follower.readEarlier().then(() => true);
    return (
      session === this.#follower.session &&
      (await attempt("read earlier messages", read())) &&
      session === this.#session
    );
  }

  #settle() {
    if (this.#following) {
      if (this.#session) this.#scroller.scrollTop = this.#scroller.scrollHeight;
      this.#top = this.#scroller.scrollTop;
    }
    this.#setFollowing(this.#following || this.#gap() <= AT_END_PX);
    noteMoves();
  }

  /** How far the reader is from the session's end. */
  #gap() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return this.#end === Infinity ? scrollHeight - scrollTop - clientHeight : Infinity;
  }

  #scrolled() {
    const { scrollTop } = this.#scroller;
    // Content that shrinks moves the position up too, but leaves it at the very end.
    if (scrollTop < this.#top && this.#gap() > AT_END_PX) this.#setFollowing(false);
    else if (this.#gap() < NEAR_END_PX) this.#setFollowing(true);
    this.#top = scrollTop;
  }

  #setFollowing(following) {
    this.#following = following;
    byId("jump").hidden = following || !this.#session || this.#gap() < NEAR_END_PX;
    setText(byId("jump-label"), this.#session?.asking.length ? "Review approval" : "Jump to latest");
  }

  #jump() {
    this.toEnd();
    (this.#list.querySelector(".approval") ?? this.#scroller).focus();
  }

  async #showEarlier() {
    const session = this.#session;
    const lacksItems = this.#first + session.prepended < PAGE_ITEMS && !session.backlog.isEmpty;
    if (lacksItems && !(await this.#readEarlier(session))) return;
    const anchor = this.#list.querySelector(":scope > :not(:empty)") ?? this.#list;
    const before = anchor.getBoundingClientRect().top;
    this.#following = false;
    this.#first = Math.max(-session.prepended, this.#first - PAGE_ITEMS);
    this.render(session);
    this.#scroller.scrollTop += anchor.getBoundingClientRect().top - before;
    this.#setFollowing(this.#gap() <= AT_END_PX);
    this.#scroller.focus({ preventScroll: true });
  }
}
