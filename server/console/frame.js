// The frame of every page: the tabs, the node's identity, and a warning if the node is down or has no quorum.

import { HttpError, post } from "./api.js";
import { h, update } from "./dom.js";
import { clock, duration } from "./format.js";
import { name, plain, text } from "./text.js";

/** @param {string} tab The path of the tab that the page is under. */
export function showTab(tab) {
  for (const link of document.querySelectorAll(".bar nav a")) {
    link.setAttribute("aria-current", link.hash === `#/${tab}` ? "page" : "false");
  }
}

/** @param {string} title @param {import("./api.js").NodeStatus} node */
export function showTitle(title, node) {
  document.title = `${plain(title)} · Node ${node.node_id} · Penstock`;
}

/** @param {import("./console.js").Status} status @param {?Error} failure */
export function showNode({ node, at }, failure) {
  document.body.classList.toggle("stale", failure !== null);
  const warning = failure
    ? outage(failure, node && at)
    : node && !node.has_quorum && noQuorum(node, at);
  update(document.getElementById("outage"), warning);
  if (!node) return;
  const [tone, state] = failure
    ? ["bad", "not answering"]
    : !node.is_ready
      ? ["warn", "not ready"]
      : ["good", `up ${duration(node.uptime_seconds)}`];
  update(
    document.getElementById("identity"),
    h("span.dot", { class: tone }),
    h("strong", `Node ${node.node_id}`),
    h("span.muted", `${state} · v${node.version}`),
    node.user && user(node.user),
  );
}

/** @param {{principal: string, has_session: boolean}} user */
function user({ principal, has_session }) {
  const onclick = () => post("logout").finally(() => location.reload());
  return [
    name(principal.replace(/^User:/, "")),
    has_session && h("button", { type: "button", onclick }, "Log out"),
  ];
}

/** @param {import("./api.js").NodeStatus} node @param {number} at */
function noQuorum({ node_id, metadata_age_seconds: age }, at) {
  // The time is rounded, so that a screen reader does not announce the warning at every poll.
  const since = clock(Math.round((at - age * 1000) / 60_000) * 60_000).slice(0, 5);
  return h(
    "p",
    h("strong", "No quorum. "),
    `Node ${node_id} hears from no active controller, so leaders and in-sync replicas are `,
    age === null ? "as it had them before it started." : `as they were at about ${since}.`,
  );
}

/** @param {Error} failure @param {?number} lastHeard */
function outage(failure, lastHeard) {
  return h(
    "p",
    h(
      "strong",
      failure instanceof HttpError
        ? ["The node refuses the console: ", text(failure.message), ". "]
        : "The node does not answer. ",
    ),
    lastHeard && `These figures are from ${clock(lastHeard)}. `,
    "The console keeps trying.",
  );
}
