// Starts the console: watches the node, and keeps the page that the address names up to date.

import { here, href } from "./address.js";
import { Refusal, Silence, ask } from "./api.js";
import { h, update } from "./dom.js";
import { showNode, showTab, showTitle } from "./frame.js";
import { cache } from "./pages/cache.js";
import { group } from "./pages/group.js";
import { groups } from "./pages/groups.js";
import { overview } from "./pages/overview.js";
import { records } from "./pages/records.js";
import { topic } from "./pages/topic.js";
import { topics } from "./pages/topics.js";
import { empty, heading, notes } from "./parts/blocks.js";
import { poll } from "./poll.js";
import { Timeline } from "./rates.js";
import { text } from "./text.js";

/**
 * @typedef {object} Page
 * @property {string} title
 * @property {() => Promise<any>} load
 * @property {(data: any, timeline: Timeline) => import("./dom.js").Child} draw
 * @property {boolean} [isLive] Drawn at each answer of the node, even before `load` has given data.
 * @property {boolean} [isStill] Loaded once.
 * @typedef {(query: URLSearchParams, timeline: Timeline) => Page} Opener
 */

/** @type {Map<string, {open: Opener, tab: string, needsBroker?: boolean}>} */
const ROUTES = new Map([
  ["", { open: overview, tab: "" }],
  ["topics", { open: topics, tab: "topics" }],
  ["topic", { open: topic, tab: "topics" }],
  ["cache", { open: cache, tab: "cache", needsBroker: true }],
  ["groups", { open: groups, tab: "groups", needsBroker: true }],
  ["group", { open: group, tab: "groups", needsBroker: true }],
  ["records", { open: records, tab: "records", needsBroker: true }],
]);
const NODE_EVERY_MS = 1000;
const NODE_PATIENCE_MS = 6000;
const PAGE_EVERY_MS = 2000;

const main = document.querySelector("main");
const timeline = new Timeline();
/** @type {?{path: string, page: Page, data: any, refusal: ?Refusal, stop: AbortController}} */
let visit = null;

/**
 * @param {string} title @param {string} what @param {string} advice Leads up to "overview".
 * @returns {Page}
 */
function notice(title, what, advice) {
  const way = () => [advice, " ", h("a", { href: href("") }, "overview"), "."];
  const draw = () => [heading(text(title)), h("section.card", null, empty(what, way()))];
  return { title, isStill: true, load: async () => true, draw };
}

/** @param {string} path @param {URLSearchParams} query @returns {Page} */
function pageAt(path, query) {
  const route = ROUTES.get(path);
  if (!route) return notice("Not found", "There is no such page", "Go to the");
  const page = route.open(query, timeline);
  if (!route.needsBroker || timeline.node.is_broker) return page;
  return notice(
    page.title,
    "This node is only a controller",
    "It holds no partitions and serves no clients. Open the console of one of the brokers in the",
  );
}

function open() {
  if (!timeline.node) return;
  const [{ path, query }, last] = [here(), visit];
  last?.stop.abort();
  const page = pageAt(path, query);
  const mine = (visit = { path, page, data: null, refusal: null, stop: new AbortController() });
  showTab(ROUTES.get(path)?.tab);
  showTitle(page.title, timeline.node);
  main.setAttribute("aria-busy", "true");
  // Within one page the old content stays until the new is ready, and so does the focus.
  if (last?.path !== path) {
    main.replaceChildren(heading(text(page.title)), h("p.loading", null, "Loading…"));
    if (last) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  draw();
  poll(
    PAGE_EVERY_MS,
    async () => {
      try {
        [mine.data, mine.refusal] = [await page.load(), null];
      } catch (error) {
        if (error instanceof Silence) return true;
        if (!(error instanceof Refusal)) throw error;
        mine.refusal = error;
        if (error.status === 404) mine.data = null;
      }
      if (mine === visit) draw();
      return !page.isStill || mine.refusal !== null;
    },
    mine.stop.signal,
  );
}

function draw() {
  const { page, data, refusal } = visit;
  if (data !== null || page.isLive) {
    const why = refusal && `Some figures are old or missing: ${refusal.message}`;
    update(main, notes(why ? [why] : []), page.draw(data, timeline));
  } else if (refusal) {
    const what = refusal.status === 404 ? "Not found" : "The node cannot show this now";
    const why = ["The node says: ", text(refusal.message), ". The console keeps asking."];
    update(main, heading(text(page.title)), h("section.card", null, empty(what, why)));
  } else {
    return;
  }
  main.removeAttribute("aria-busy");
}

async function watchNode() {
  let failure = null;
  try {
    timeline.add(await ask("node", {}, NODE_PATIENCE_MS), Date.now());
  } catch (error) {
    failure = error;
    timeline.interrupt();
  }
  showNode(timeline, failure);
  if (!visit) open();
  else if (visit.page.isLive) draw();
  return true;
}

addEventListener("hashchange", open);
addEventListener("redraw", draw);
document.addEventListener("visibilitychange", () => timeline.interrupt());
poll(NODE_EVERY_MS, watchNode);
