// Starts the console: polls the node, and keeps the page that the URL names up to date.

import { here, href } from "./address.js";
import { HttpError, NetworkError, ask } from "./api.js";
import { h, update } from "./dom.js";
import { clock } from "./format.js";
import { showNode, showTab, showTitle } from "./frame.js";
import { cache } from "./pages/cache.js";
import { group } from "./pages/group.js";
import { groups } from "./pages/groups.js";
import { links } from "./pages/links.js";
import { showLogin } from "./pages/login.js";
import { overview } from "./pages/overview.js";
import { record } from "./pages/record.js";
import { records } from "./pages/records.js";
import { topic } from "./pages/topic.js";
import { topics } from "./pages/topics.js";
import { empty, heading, notes } from "./parts/blocks.js";
import { poll } from "./poll.js";
import { text } from "./text.js";

/**
 * @typedef {{node: ?import("./api.js").NodeStatus, at: number}} Status The node's latest response,
 *   and when it came.
 * @typedef {object} Page
 * @property {string} title
 * @property {() => Promise<any>} load
 * @property {(data: any, status: Status) => import("./dom.js").Child} draw
 * @property {boolean} [isLive] The page is drawn at each poll of the node, even without its data.
 * @property {boolean} [isStill] The page is loaded only once.
 * @typedef {(query: URLSearchParams, status: Status, stop: AbortSignal) => Page} Opener
 */

/** @type {Map<string, {open: Opener, tab: string, needsBroker?: boolean}>} */
const ROUTES = new Map([
  ["", { open: overview, tab: "" }],
  ["topics", { open: topics, tab: "topics" }],
  ["topic", { open: topic, tab: "topics" }],
  ["links", { open: links, tab: "links" }],
  ["cache", { open: cache, tab: "cache" }],
  ["groups", { open: groups, tab: "groups", needsBroker: true }],
  ["group", { open: group, tab: "groups", needsBroker: true }],
  ["records", { open: records, tab: "records", needsBroker: true }],
  ["record", { open: record, tab: "records", needsBroker: true }],
]);
const NODE_EVERY_MS = 1000;
const NODE_TIMEOUT_MS = 6000;
const PAGE_EVERY_MS = 2000;
const SLOWEST_PAGE_MS = 10_000;
const BYTES_PER_MS = 50;

const main = document.querySelector("main");
/** @type {Status} */
const status = { node: null, at: 0 };
/**
 * @type {?{path: string, page: Page, data: any, loadedAt?: number, httpError: ?HttpError,
 *   stop: AbortController}}
 */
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

/** @param {string} path @param {URLSearchParams} query @param {AbortSignal} stop */
function pageAt(path, query, stop) {
  const route = ROUTES.get(path);
  if (!route) return notice("Not found", "There is no such page", "Go to the");
  const page = route.open(query, status, stop);
  if (!route.needsBroker || status.node.is_broker) return page;
  return notice(
    page.title,
    "This node is only a controller",
    "Groups and records need a broker. Open the console of one of the brokers in the",
  );
}

/** A large response costs the node more, so it is asked for less often. @param {any} data */
function period(data) {
  return Math.min(
    SLOWEST_PAGE_MS,
    Math.max(PAGE_EVERY_MS, JSON.stringify(data).length / BYTES_PER_MS),
  );
}

function open() {
  if (!status.node) return;
  const [{ path, query }, last] = [here(), visit];
  last?.stop.abort();
  const stop = new AbortController();
  const page = pageAt(path, query, stop.signal);
  const mine = (visit = { path, page, data: null, httpError: null, stop });
  showTab(ROUTES.get(path)?.tab);
  showTitle(page.title, status.node);
  main.setAttribute("aria-busy", "true");
  // Within one page the old content and the focus stay until the new content is ready.
  if (last?.path !== path) {
    main.replaceChildren(heading(text(page.title)), h("p.loading", "Loading…"));
    if (last) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  draw();
  poll(
    () => (page.isStill ? PAGE_EVERY_MS : period(mine.data)),
    async () => {
      try {
        [mine.data, mine.httpError, mine.loadedAt] = [await page.load(), null, Date.now()];
      } catch (error) {
        if (error instanceof NetworkError) return true;
        if (!(error instanceof HttpError)) throw error;
        mine.httpError = error;
        if (error.status < 500) mine.data = null;
      }
      if (mine === visit) draw();
      return !page.isStill || mine.httpError !== null;
    },
    mine.stop.signal,
  );
}

function draw() {
  if (!visit) return;
  const { page, data, httpError } = visit;
  if (data !== null || page.isLive) {
    const since = data === null ? "" : ` from ${clock(visit.loadedAt)}`;
    const why = httpError && `Some figures are missing or old${since}: ${httpError.message}`;
    update(main, notes(why ? [why] : []), page.draw(data, status));
  } else if (httpError) {
    const what =
      { 403: "Not allowed", 404: "Not found" }[httpError.status] ?? "The node cannot show this now";
    const why = ["The node says: ", text(httpError.message), ". The console keeps asking."];
    update(main, heading(text(page.title)), h("section.card", empty(what, why)));
  } else {
    return;
  }
  main.removeAttribute("aria-busy");
}

async function watchNode() {
  const hadQuorum = status.node?.has_quorum;
  let failure = null;
  try {
    Object.assign(status, { node: await ask("cluster", {}, NODE_TIMEOUT_MS), at: Date.now() });
  } catch (error) {
    failure = error;
  }
  if (failure?.status === 401) {
    visit?.stop.abort();
    [visit, status.node] = [null, null];
    showNode(status, null);
    showLogin(main);
    return false;
  }
  showNode(status, failure);
  if (!visit) open();
  else if (visit.page.isLive || status.node.has_quorum !== hadQuorum) draw();
  return true;
}

addEventListener("hashchange", open);
addEventListener("redraw", draw);
poll(NODE_EVERY_MS, watchNode);
