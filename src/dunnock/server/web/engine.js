// The live view. The server gives every time as seconds ago, so the two clocks need not agree.
import { call } from "./api.js";
import { box, counted, element, number } from "./dom.js";

const POLL_MS = 500;
const SPANS = [10, 30, 60]; // seconds that the time axis may cover
const ENDS = ["completed", "failed"];

const byId = (id) => document.getElementById(id);
const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);

// `onModels` is called at the start, and again whenever other models are loaded.
export async function watchEngine(onModels) {
  const problem = document.querySelector("#engine .error");
  let paused = false;
  let known = null;
  byId("pause").addEventListener("click", () => {
    paused = !paused;
    byId("pause").textContent = paused ? "Resume" : "Pause";
  });
  for (;;) {
    try {
      if (!paused && !document.hidden) {
        const { models } = await call("engine");
        const names = JSON.stringify(models.map((model) => model.id));
        if (names !== known) await onModels();
        known = names;
        problem.textContent = "";
        if (!paused) draw(models);
      }
    } catch (error) {
      if (problem.textContent !== error.message) problem.textContent = error.message;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function draw(models) {
  const requests = models.flatMap((model) => model.requests.map((each) => ({ ...each, model })));
  const oldest = Math.max(0, ...requests.map((request) => request.states[0].seconds_ago));
  const span = SPANS.find((seconds) => seconds >= oldest) ?? SPANS.at(-1);

  for (const state of ["waiting", "prefilling", "decoding"]) {
    byId(state).textContent = number(sum(models, state));
  }
  byId("caches").replaceChildren(...models.filter((model) => model.kv_capacity_tokens).map(cache));
  drawThroughput(models.flatMap((model) => model.seconds), span);
  byId("span").textContent = `${span} s ago`;
  requests.sort((a, b) => b.id - a.id);
  byId("requests").replaceChildren(...requests.map((request) => lane(request, span)));
}

function cache(model) {
  const { kv_used_tokens: used, kv_cached_tokens: cached, kv_capacity_tokens: capacity } = model;
  const figures = `${number(used)} in use and ${number(cached)} cached, of ${number(capacity)} tokens`;
  const name = element("span", "hint", model.id);
  return element(
    "div",
    "",
    element("div", "bar", element("h3", "", "KV cache"), name),
    element(
      "div",
      "meter",
      box("decoding", { width: used / capacity }),
      box("waiting", { width: cached / capacity }),
    ),
    element("p", "hint", figures),
  );
}

function drawThroughput(seconds, span) {
  const shown = seconds.filter((second) => second.seconds_ago < span + 1);
  const bars = [...Map.groupBy(shown, (second) => second.seconds_ago)].map(([ago, models]) => ({
    ago,
    generated: sum(models, "generated_tokens"),
    computed: sum(models, "computed_tokens"),
  }));
  const peak = Math.max(0, ...bars.map((bar) => bar.computed));
  const lastWhole = bars.find(({ ago }) => ago >= 1 && ago < 2);
  byId("rate").textContent = number(lastWhole?.generated ?? 0);
  byId("peak").textContent = `peak ${counted(peak, "token")} a second`;
  byId("chart").replaceChildren(
    ...bars.flatMap(({ ago, generated, computed }) => {
      const place = { left: 1 - ago / span, width: 1 / span };
      return [
        box("prefilling", { ...place, height: computed / peak }),
        box("decoding", { ...place, height: generated / peak }),
      ];
    }),
  );
}

function lane(request, span) {
  const { states, model } = request;
  const segments = states.map(({ state, seconds_ago: start }, i) => {
    const end = ENDS.includes(state) ? start : (states[i + 1]?.seconds_ago ?? 0);
    return box(state, { left: 1 - start / span, width: (start - end) / span });
  });
  const { state } = states.at(-1);
  const word = request.finish_reason === "cancelled" ? "cancelled" : state;
  const sizes = `${number(request.prompt_tokens)} in, ${number(request.generated_tokens)} out`;
  const label = [element("i", `key ${state}`), element("b", "", word), " ", sizes];
  const row = element("li", "lane", element("span", "", ...label), element("div", "track", ...segments));
  row.title = `Request ${request.id} to ${model.id}: ${counted(request.cached_tokens, "prompt token")} cached`;
  return row;
}
