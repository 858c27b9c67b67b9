// The live view. The server gives every time as seconds ago, so the two clocks need not agree.
import { onServerAnswer } from "./connection.js";
import { box, byId, counted, element, number } from "./dom.js";

const SPANS = [10, 30, 60]; // The time axis covers one of these, in seconds.
const ENDS = ["completed", "failed"];
const PLACES = { decoding: 0, prefilling: 1, waiting: 2, completed: 3, failed: 3 };

const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const place = (request) => PLACES[request.states.at(-1).state];

let isPaused = false;

export const isEngineWatched = () => !isPaused && !byId("engine").hidden;

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
});
onServerAnswer((models) => {
  if (isEngineWatched()) draw(models);
});

function draw(models) {
  const requests = models.flatMap((model) => model.requests.map((each) => ({ ...each, model })));
  const oldest = Math.max(0, ...requests.map((request) => request.states[0].seconds_ago));
  const span = SPANS.find((seconds) => seconds >= oldest) ?? SPANS.at(-1);

  for (const state of ["waiting", "prefilling", "decoding"]) {
    byId(state).textContent = number(sum(models, state));
  }
  byId("caches").replaceChildren(...models.filter((model) => model.kv_capacity_tokens).map(cache));
  drawThroughput(
    models.flatMap((model) => model.seconds),
    span,
  );
  byId("span").textContent = `${span} s ago`;
  requests.sort((a, b) => place(a) - place(b) || b.id - a.id);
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
      const column = { left: 1 - ago / span, width: 1 / span };
      return [
        box("prefilling", { ...column, height: computed / peak }),
        box("decoding", { ...column, height: generated / peak }),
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
  const row = element(
    "li",
    "lane",
    element("span", "", ...label),
    element("div", "track", ...segments),
  );
  row.title = `Request ${request.id} to ${model.id}: ${counted(request.cached_tokens, "prompt token")} cached`;
  return row;
}
