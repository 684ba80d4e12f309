// Starts the console: polls the node, and keeps the page that the URL names up to date.

import { here, href } from "./address.js";
import { HttpError, NetworkError, ask } from "./api.js";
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
 * @property {boolean} [isLive] The page is drawn at each poll of the node, even without its data.
 * @property {boolean} [isStill] The page is loaded only once.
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
const NODE_TIMEOUT_MS = 6000;
const PAGE_EVERY_MS = 2000;

const main = document.querySelector("main");
const timeline = new Timeline();
/** @type {?{path: string, page: Page, data: any, httpError: ?HttpError, stop: AbortController}} */
let visit = null;

/**
 * @param {string} title @param {string} what @param {string} advice Precedes a link to the overview.
 * @returns {Page}
 */
function notice(title, what, advice) {
  const way = () => [advice, " ", h("a", { href: href("") }, "overview"), "."];
  const draw = () => [heading(text(title)), h("section.card", empty(what, way()))];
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
  const mine = (visit = { path, page, data: null, httpError: null, stop: new AbortController() });
  showTab(ROUTES.get(path)?.tab);
  showTitle(page.title, timeline.node);
  main.setAttribute("aria-busy", "true");
  // Within one page the old content and the focus stay until the new content is ready.
  if (last?.path !== path) {
    main.replaceChildren(heading(text(page.title)), h("p.loading", "Loading…"));
    if (last) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  draw();
  poll(
    PAGE_EVERY_MS,
    async () => {
      try {
        [mine.data, mine.httpError] = [await page.load(), null];
      } catch (error) {
        if (error instanceof NetworkError) return true;
        if (!(error instanceof HttpError)) throw error;
        mine.httpError = error;
        if (error.status === 404) mine.data = null;
      }
      if (mine === visit) draw();
      return !page.isStill || mine.httpError !== null;
    },
    mine.stop.signal,
  );
}

function draw() {
  const { page, data, httpError } = visit;
  if (data !== null || page.isLive) {
    const why = httpError && `Some figures are old or missing: ${httpError.message}`;
    update(main, notes(why ? [why] : []), page.draw(data, timeline));
  } else if (httpError) {
    const what = httpError.status === 404 ? "Not found" : "The node cannot show this now";
    const why = ["The node says: ", text(httpError.message), ". The console keeps asking."];
    update(main, heading(text(page.title)), h("section.card", empty(what, why)));
  } else {
    return;
  }
  main.removeAttribute("aria-busy");
}

async function watchNode() {
  let failure = null;
  try {
    timeline.add(await ask("node", {}, NODE_TIMEOUT_MS), Date.now());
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
