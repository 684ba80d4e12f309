// Repeats a task, one run at a time, and only while the tab is visible.

const LONGEST_REST_MS = 10_000;

async function visible() {
  while (document.hidden) {
    await new Promise((wake) =>
      document.addEventListener("visibilitychange", wake, { once: true }),
    );
  }
}

/**
 * Waits longer after a slow run, so that a busy node is polled less.
 * @param {number | (() => number)} everyMs
 * @param {() => Promise<boolean>} task Returns whether to continue.
 * @param {AbortSignal} [stop]
 * @param {number} [restFactor] The least rest, as a multiple of the run's own time.
 */
export async function poll(everyMs, task, stop, restFactor = 2) {
  for (await visible(); !stop?.aborted; await visible()) {
    const began = performance.now();
    if (!(await task())) return;
    const took = performance.now() - began;
    const rest = Math.max(
      (everyMs.call?.() ?? everyMs) - took,
      Math.min(restFactor * took, LONGEST_REST_MS),
    );
    await new Promise((wake) => setTimeout(wake, rest));
  }
}
