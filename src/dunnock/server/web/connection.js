// Polls the server, and shows a notice for as long as it does not answer.
import { call } from "./api.js";
import { byId, setText } from "./dom.js";

const POLL_MS = 500;
const SLOW_POLL_MS = 2000;
const LATE_MS = 4000;
const GIVE_UP_MS = 20000;
const LATE = "The server is not answering. It may be frozen or very busy.";

const listeners = [];

// `listener(engines, isBack)` gets the loaded models of `/engine`, and whether an outage has ended.
export function onServerAnswer(listener) {
  listeners.push(listener);
}

function setNotice(text) {
  setText(byId("server-notice"), text);
  document.body.classList.toggle("offline", text !== "");
}

async function poll() {
  const controller = new AbortController();
  const timers = [
    setTimeout(() => setNotice(LATE), LATE_MS),
    setTimeout(() => controller.abort(), GIVE_UP_MS),
  ];
  const reply = await call("engine", null, { signal: controller.signal }).catch((error) => {
    setNotice(controller.signal.aborted ? LATE : error.message);
  });
  timers.forEach(clearTimeout);
  if (!reply) return;
  const isBack = document.body.classList.contains("offline");
  setNotice("");
  for (const listener of listeners) listener(reply.models, isBack);
}

// `isWatched()` says whether anything on the screen needs the faster rate.
export async function watchServer(isWatched) {
  let last = -Infinity;
  for (;;) {
    if (!document.hidden && (isWatched() || performance.now() - last >= SLOW_POLL_MS)) {
      await poll().catch(reportError);
      last = performance.now();
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
