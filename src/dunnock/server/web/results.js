// The tables of the Embed and Rerank tabs. Each function gives a table and facts for its summary.
import { box, counted, element, prose } from "./dom.js";

const SHOWN_VALUES = 3;

function table(model, headings, rows) {
  const head = element("tr", "", ...headings.map((heading) => element("th", "", heading)));
  const caption = element("caption", "", `Results from ${model}`);
  return element("table", "", caption, element("thead", "", head), element("tbody", "", ...rows));
}

function row({ line, detail, score, share, mark }) {
  const meter = element("div", "meter", box("decoding", { width: Math.max(0, share) }));
  const about = element("div", "hint", [`line ${line.number}`, detail].filter(Boolean).join(" · "));
  if (mark) about.prepend(element("mark", "", mark), " ");
  const text = element("td", "", prose("div", "text", line.text), about);
  return element("tr", "", text, element("td", "", score.toFixed(3), meter));
}

function cosine(x, y) {
  const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
  return dot(x, y) / Math.sqrt(dot(x, x) * dot(y, y)) || 0;
}

export function embeddingResults({ model, data, usage }, lines) {
  const [first, ...others] = data.map(({ embedding }, index) => {
    const score = cosine(data[0].embedding, embedding);
    const start = embedding.slice(0, SHOWN_VALUES).map((value) => value.toFixed(3));
    return { line: lines[index], detail: `[${start.join(", ")}, …]`, score, share: score };
  });
  others.sort((a, b) => b.score - a.score);
  if (others.length) others[0].mark = "Closest";
  return {
    table: table(
      model,
      ["The first line, then the closest to it", "Cosine"],
      [first, ...others].map(row),
    ),
    facts: [counted(data[0].embedding.length, "dimension"), counted(usage.total_tokens, "token")],
  };
}

export function rerankResults({ model, results, usage }, lines, warning) {
  // Some models score from 0 to 1, and others give any number.
  const low = Math.min(0, results.at(-1).relevance_score);
  const high = Math.max(1, results[0].relevance_score);
  const rows = results.map(({ index, relevance_score: score }) =>
    row({ line: lines[index], score, share: (score - low) / (high - low) }),
  );
  const heading = warning ? "Document, in an order that may be wrong" : "Document, best first";
  return {
    table: table(model, [heading, "Score"], rows),
    facts: [counted(usage.total_tokens, "token")],
  };
}
