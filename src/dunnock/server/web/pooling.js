// The Embed and Rerank tabs: one job at a time, and each model's latest outcome.
import { call, TOO_LONG } from "./api.js";
import { button, byId, counted, duration, element, isComposing, number } from "./dom.js";
import { pickers } from "./models.js";
import { ProblemView } from "./problems.js";
import { embeddingResults, rerankResults } from "./results.js";
import { keepField } from "./storage.js";

// The server counts the texts that it was sent from 0, as in "text 2: the input has 600 tokens".
const FAULTY_INPUT = /^(text|pair|query) (\d+): /;
const SIZES = /has (\d+) (token|character)s, but the limit is (\d+)/;

// Gives the lines that are not blank, each with its number and its place in the field.
function linesOf(value) {
  let next = 0;
  const lines = value.split("\n").map((text, index) => {
    const start = next;
    next += text.length + 1;
    return { text, start, number: index + 1 };
  });
  return lines.filter(({ text }) => text.trim());
}

class PoolingPanel {
  #outcomes = new Map();
  #job = null;

  // `bodyOf(texts, fields)` gives the request's own fields, and `present` draws the reply.
  constructor(tab, path, bodyOf, present) {
    const form = byId(tab).querySelector("form");
    Object.assign(this, {
      form,
      fields: form.elements,
      picker: pickers[tab],
      path,
      bodyOf,
      present,
    });
    this.problem = new ProblemView(form.querySelector(".problem"));
    for (const field of form.querySelectorAll("textarea, input"))
      keepField(`${tab}.${field.name}`, field);
    this.picker.onChange = () => this.#draw();
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#run();
    });
    this.fields.run.addEventListener("click", (event) => {
      if (event.detail > 1) event.preventDefault(); // A quick job ends within a double click.
    });
    this.fields.stop.addEventListener("click", () => this.#job?.controller.abort());
    // Capturing puts this before the chat's use of the key.
    document.addEventListener("keydown", (event) => this.#onKey(event), true);
  }

  #onKey(event) {
    if (!this.form.checkVisibility() || isComposing(event)) return;
    if (event.key === "Escape" && this.#job) this.#job.controller.abort();
    else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.form.requestSubmit();
    else return;
    event.preventDefault();
  }

  async #run() {
    const model = this.picker.value;
    const lines = linesOf(this.fields.texts.value);
    if (!lines.length) return this.problem.show({ message: "Write at least one line." });
    const own = this.bodyOf(
      lines.map(({ text }) => text),
      this.fields,
    );
    const body = { model, ...own, truncate: this.fields.truncate.checked || undefined };
    if (this.#job?.key === JSON.stringify(body)) return;
    this.#job?.controller.abort();
    const job = (this.#job = {
      model,
      key: JSON.stringify(body),
      controller: new AbortController(),
    });
    this.#draw();
    const outcome = await this.#compute(body, lines, job.controller.signal);
    if (outcome) this.#outcomes.set(model, outcome);
    if (this.#job !== job) return;
    this.#job = null;
    this.#draw();
  }

  // Gives null for a job that was stopped.
  async #compute(body, lines, signal) {
    const started = performance.now();
    let warning = "";
    try {
      const reply = await call(this.path, body, { signal, onWarning: (text) => (warning = text) });
      const time = duration(performance.now() - started);
      const { table, facts } = this.present(reply, lines, warning);
      if (body.truncate) facts.push("any long line was truncated");
      const nodes = warning
        ? [element("p", "notice", `The server warns: ${warning}`), table]
        : [table];
      return { nodes, summary: [...facts, time].join(" · ") };
    } catch (error) {
      return signal.aborted ? null : { error, lines };
    }
  }

  #draw() {
    const job = this.#job;
    const outcome = this.#outcomes.get(this.picker.value) ?? {};
    const isOwn = job?.model === this.picker.value;
    if (!job && document.activeElement === this.fields.stop) this.fields.run.focus();
    this.fields.stop.hidden = !job;
    const working = isOwn ? "Working…" : job && `Working with ${job.model}…`;
    this.form.querySelector("[role=status]").textContent = working ?? outcome.summary ?? "";
    this.form.querySelector(".results").replaceChildren(...(outcome.nodes ?? []));
    this.problem.clear();
    if (outcome.error && !isOwn) {
      this.#outcomes.delete(this.picker.value); // An error is shown once, as it soon goes stale.
      this.#explain(outcome.error, outcome.lines);
    }
  }

  #explain(error, lines) {
    const [prefix, kind, index] = FAULTY_INPUT.exec(error.message) ?? [];
    if (!kind) return this.problem.show(error);
    const line = kind === "query" ? null : lines[index];
    const subject = line ? `Line ${line.number}` : "The query";
    const ways = line ? [button("Select the line", "", () => this.#select(line))] : [];
    let message = `${subject}: ${error.message.slice(prefix.length)}`;
    const [, size, unit, limit] = SIZES.exec(error.message) ?? [];
    if (error.code === TOO_LONG && size) {
      const has = kind === "pair" ? "with the query it has" : "it has";
      message = `${subject} is too long: ${has} ${counted(Number(size), unit)}, and the limit is ${number(limit)}.`;
      if (unit === "token")
        ways.unshift(button("Truncate and try again", "", () => this.#truncate()));
    }
    this.problem.show({ message }, ...ways);
  }

  #truncate() {
    if (!this.fields.truncate.checked) this.fields.truncate.click();
    this.fields.run.focus();
    this.#run();
  }

  // A field scrolls to its caret when it gains the focus, but not to a new selection.
  #select({ start, text }) {
    this.fields.texts.setSelectionRange(start, start);
    this.fields.texts.focus();
    this.fields.texts.setSelectionRange(start, start + text.length);
  }
}

new PoolingPanel("embed", "v1/embeddings", (input) => ({ input }), embeddingResults);
new PoolingPanel(
  "rerank",
  "v1/rerank",
  (documents, fields) => ({ query: fields.query.value, documents, return_documents: false }),
  rerankResults,
);
