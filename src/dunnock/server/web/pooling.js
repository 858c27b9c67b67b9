// The panels that try embeddings and reranking.
import { call } from "./api.js";
import { box, counted, element, number } from "./dom.js";

const SHOWN_VALUES = 3;

// `run(fields, texts)` gives the headings of a table, its rows and a summary.
function panel(id, run) {
  const form = document.querySelector(`#${id} form`);
  const [status, problem, results] = ["[role=status]", ".error", ".results"].map((selector) =>
    form.querySelector(selector),
  );
  let latest = 0;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const texts = form.elements.texts.value.split("\n").filter((line) => line.trim());
    const [turn, started] = [++latest, performance.now()];
    status.textContent = "Working…";
    const outcome = await run(form.elements, texts).catch((error) => ({ error }));
    if (turn !== latest) return;
    const { error, headings, rows, summary } = outcome;
    problem.textContent = error?.message ?? "";
    status.textContent = error ? "" : `${summary} · ${number(performance.now() - started)}\u00a0ms`;
    results.replaceChildren(...(error ? [] : [table(headings, rows)]));
  });
}

function table(headings, rows) {
  const head = element("tr", "", ...headings.map((heading) => element("th", "", heading)));
  return element("table", "", element("thead", "", head), element("tbody", "", ...rows));
}

function row(text, detail, score, share) {
  const meter = element("div", "meter", box("decoding", { width: Math.max(0, share) }));
  return element(
    "tr",
    "",
    element("td", "", element("div", "text", text), element("div", "hint", detail)),
    element("td", "", score.toFixed(3), meter),
  );
}

function cosine(x, y) {
  const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
  return dot(x, y) / Math.sqrt(dot(x, x) * dot(y, y)) || 0;
}

panel("embed", async (fields, texts) => {
  const reply = await call("v1/embeddings", { model: fields.model.value, input: texts });
  const vectors = reply.data.map((each) => each.embedding);
  return {
    headings: ["Text and vector", "Cosine to the first"],
    rows: vectors.map((vector, i) => {
      const start = vector.slice(0, SHOWN_VALUES).map((value) => value.toFixed(3));
      const similarity = cosine(vectors[0], vector);
      return row(texts[i], `[${start.join(", ")}, …]`, similarity, similarity);
    }),
    summary: `${counted(vectors[0].length, "dimension")} · ${counted(reply.usage.total_tokens, "token")}`,
  };
});

panel("rerank", async (fields, documents) => {
  const body = { model: fields.model.value, query: fields.query.value, documents };
  const { results, usage } = await call("v1/rerank", body);
  // Some models score from 0 to 1, and others give any number.
  const low = Math.min(0, results.at(-1).relevance_score);
  const high = Math.max(1, results[0].relevance_score);
  return {
    headings: ["Document, best first", "Score"],
    rows: results.map(({ index, relevance_score: score }) =>
      row(documents[index], `document ${index + 1}`, score, (score - low) / (high - low)),
    ),
    summary: counted(usage.total_tokens, "token"),
  };
});
