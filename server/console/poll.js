// Repeats a task, one run at a time, and only while the tab can be seen.

const LONGEST_REST_MS = 10_000;

async function visible() {
  while (document.hidden) {
    await new Promise((wake) =>
      document.addEventListener("visibilitychange", wake, { once: true }),
    );
  }
}

/**
 * A slow task rests for longer, so that a busy node is asked less.
 * @param {number} everyMs
 * @param {() => Promise<boolean>} task Says whether to go on.
 * @param {AbortSignal} [stop]
 */
export async function poll(everyMs, task, stop) {
  for (await visible(); !stop?.aborted; await visible()) {
    const began = performance.now();
    if (!(await task())) return;
    const took = performance.now() - began;
    const rest = Math.max(everyMs - took, Math.min(2 * took, LONGEST_REST_MS));
    await new Promise((wake) => setTimeout(wake, rest));
  }
}
