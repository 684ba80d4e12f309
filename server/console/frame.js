// The frame of every page: the tabs, the node's identity, and a warning if the node is down.

import { HttpError } from "./api.js";
import { h, update } from "./dom.js";
import { clock, duration } from "./format.js";
import { plain, text } from "./text.js";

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

/** @param {import("./rates.js").Timeline} timeline @param {?Error} failure */
export function showNode({ node, at }, failure) {
  document.body.classList.toggle("stale", failure !== null);
  update(document.getElementById("outage"), failure && outage(failure, node && at));
  if (!node) return;
  const [tone, state] = failure
    ? ["bad", "not answering"]
    : node.not_ready_because
      ? ["warn", "not ready"]
      : ["good", `up ${duration(node.uptime_seconds)}`];
  update(
    document.getElementById("identity"),
    h("span.dot", { class: tone }),
    h("strong", `Node ${node.node_id}`),
    h("span.muted", `${state} · v${node.version}`),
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
