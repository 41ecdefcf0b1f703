// The transcript on the page: a window on a session's latest items, which follows the end until the reader leaves it.

import { byId, keyed, setText } from "./dom.js";
import { itemView } from "./items.js";

const PAGE_ITEMS = 100;
const AT_END_PX = 2;
const NEAR_END_PX = 32;

export class Transcript {
  #scroller = byId("scroller");
  #list = byId("transcript");
  #context = {};
  #show = keyed(this.#list, (item) => itemView(item, this.#context));
  #session = null;
  #first = 0;
  #following = true;
  #top = 0;

  constructor(connection, actions) {
    Object.assign(this.#context, { connection, actions });
    this.#scroller.addEventListener("scroll", () => this.#scrolled(), { passive: true });
    // What the reader has just opened must not be scrolled away.
    this.#list.addEventListener("toggle", () => this.#setFollowing(this.#gap() <= AT_END_PX), true);
    new ResizeObserver(() => this.#settle()).observe(this.#scroller);
    byId("earlier").onclick = () => this.#showEarlier();
    byId("jump").onclick = () => this.#jump();
  }

  render(session) {
    if (session !== this.#session) {
      this.#session = session;
      this.#context = { ...this.#context, session, sessionId: session?.id };
      this.#first = this.#scroller.scrollTop = 0;
      this.#following = true;
    }
    const items = session?.items ?? [];
    if (this.#following && items.length - this.#first > 2 * PAGE_ITEMS) this.#first = items.length - PAGE_ITEMS;
    if (this.#first >= items.length) this.#first = Math.max(0, items.length - PAGE_ITEMS);
    byId("earlier").hidden = this.#first === 0;
    this.#show(items.slice(this.#first));
    this.#settle();
  }

  toEnd() {
    this.#following = true;
    this.#settle();
  }

  #settle() {
    if (this.#following) {
      if (this.#session) this.#scroller.scrollTop = this.#scroller.scrollHeight;
      this.#top = this.#scroller.scrollTop;
    }
    this.#setFollowing(this.#following || this.#gap() <= AT_END_PX);
  }

  #gap() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - clientHeight;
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

  #showEarlier() {
    const anchor = this.#list.querySelector(":scope > :not(:empty)");
    const before = anchor.getBoundingClientRect().top;
    this.#following = false;
    this.#first = Math.max(0, this.#first - PAGE_ITEMS);
    this.render(this.#session);
    this.#scroller.scrollTop += anchor.getBoundingClientRect().top - before;
    this.#scroller.focus({ preventScroll: true });
  }
}
