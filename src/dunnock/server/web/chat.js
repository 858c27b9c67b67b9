import { stream } from "./api.js";
import { counted, element, number } from "./dom.js";
import { Attachments, picture } from "./pictures.js";

const form = document.querySelector("#chat form");
const fields = form.elements;
const turns = document.getElementById("turns");
const problem = form.querySelector(".error");
const attached = new Attachments(form.querySelector(".attached"), (why) => (problem.textContent = why));

let messages = [];
let running = null; // the AbortController of the answer under way

class AnswerView {
  reasoning = element("div", "text");
  fold = element("details", "", element("summary", "", "Reasoning"), this.reasoning);
  text = element("div", "text");
  note = element("p", "hint");
  root = element("div", "answer", this.fold, this.text, this.note);

  constructor() {
    this.fold.hidden = true;
    this.root.setAttribute("aria-busy", true); // a screen reader waits for the whole of it
  }

  add({ content, reasoning_content: reasoning }) {
    if (reasoning) {
      this.fold.hidden = false;
      this.reasoning.append(reasoning);
    }
    if (content) this.text.append(content);
  }
}

// Keep the end of the conversation in view, unless the reader has scrolled away from it.
function following(change) {
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

function body(conversation) {
  const system = fields.system.value.trim();
  const numeric = (field) => (field.value === "" ? undefined : field.valueAsNumber);
  return {
    model: fields.model.value,
    messages: system ? [{ role: "system", content: system }, ...conversation] : conversation,
    temperature: numeric(fields.temperature),
    max_tokens: numeric(fields.max_tokens),
    stream_options: { include_usage: true },
  };
}

// Fills in the answer, and gives the note to put under it.
async function receive(conversation, answer, signal) {
  const started = performance.now();
  let first, last, ending, tokens;
  for await (const chunk of stream("v1/chat/completions", body(conversation), signal)) {
    for (const choice of chunk.choices) {
      last = performance.now();
      first ??= last;
      ending = choice.finish_reason;
      following(() => answer.add(choice.delta));
    }
    tokens = chunk.usage?.completion_tokens;
  }
  const notes = [counted(tokens, "token")];
  if (tokens > 1 && last > first) {
    notes.push(`${number((1000 * (tokens - 1)) / (last - first))} tokens a second`);
  }
  notes.push(`first after ${number(first - started)}\u00a0ms`);
  if (ending === "length") notes.push("cut off at the limit");
  return notes.join(" · ");
}

function setRunning(controller) {
  running = controller;
  if ([fields.send, fields.stop].includes(document.activeElement)) fields.message.focus();
  fields.send.hidden = running !== null;
  fields.stop.hidden = running === null;
}

async function send(content, urls) {
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const parts = [...images, { type: "text", text: content }];
  const asked = { role: "user", content: urls.length ? parts : content };
  const question = element("div", "user text", content);
  if (urls.length) question.prepend(element("div", "pictures", ...urls.map(picture)));
  attached.set([]);
  const answer = new AnswerView();
  problem.textContent = fields.message.value = "";
  turns.append(question, answer.root);
  turns.scrollTop = turns.scrollHeight;
  setRunning(new AbortController());

  let note;
  try {
    note = await receive([...messages, asked], answer, running.signal);
  } catch (error) {
    note = running.signal.aborted ? "Stopped" : "Failed";
    if (!running.signal.aborted) problem.textContent = error.message;
  }
  setRunning(null);
  if (!answer.root.isConnected) return; // a new chat has begun
  if (problem.textContent && answer.fold.hidden && !answer.text.textContent) {
    // Nothing came of it, so the message goes back to be changed or sent again.
    question.remove();
    answer.root.remove();
    fields.message.value = [content, fields.message.value].filter(Boolean).join("\n");
    attached.set([...urls, ...attached.urls]);
    return;
  }
  messages.push(asked, { role: "assistant", content: answer.text.textContent });
  answer.root.setAttribute("aria-busy", false);
  following(() => answer.note.append(note));
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await attached.ready;
  const hasContent = fields.message.value.trim() || attached.urls.length;
  if (!running && hasContent) send(fields.message.value, attached.urls);
});
fields.attach.addEventListener("click", () => fields.files.click());
fields.files.addEventListener("change", () => {
  attached.add([...fields.files.files]);
  fields.files.value = ""; // or the same file could not be chosen again
  fields.message.focus();
});
fields.message.addEventListener("paste", (event) => {
  // A spreadsheet copies its cells as a picture too, and then their text is what is meant.
  const { files, types } = event.clipboardData;
  const isRichText = types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isRichText) return;
  event.preventDefault();
  attached.add([...files]);
});
// Anywhere on the page, since a browser would otherwise leave it to show the file.
for (const name of ["dragover", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop" && form.checkVisibility()) attached.add([...event.dataTransfer.files]);
  });
}
// A browser cannot point at a bad value inside folded settings.
form.addEventListener("invalid", () => (form.querySelector(".settings").open = true), true);
form.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
fields.message.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});
fields.stop.addEventListener("click", () => running?.abort());
fields.clear.addEventListener("click", () => {
  running?.abort();
  messages = [];
  attached.set([]);
  turns.replaceChildren();
  problem.textContent = "";
  fields.message.focus();
});
