// The server's models: the Models tab, and what each tab's picker offers.
import { call } from "./api.js";
import { onServerAnswer } from "./connection.js";
import { button, byId, counted, element, number, setText } from "./dom.js";
import { ModelPicker } from "./picker.js";
import { showTab, suggestTab } from "./tabs.js";

export const pickers = {
  chat: new ModelPicker("chat", "generate"),
  embed: new ModelPicker("embed", "embed"),
  rerank: new ModelPicker("rerank", "score"),
};

// A model is described by its main task.
const KINDS = {
  generate: "Language model",
  embed: "Embedding model",
  token_embed: "Embedding model, by token",
  score: "Reranker",
  classify: "Classifier",
  token_classify: "Classifier of tokens",
};

let engines = new Map(); // These are the loaded models, by name.
let rows = [];
let listed = ""; // The rows were made from this JSON.
let isStale = true;
let isListing = false;

// An adapter runs in its parent's engine.
const engineOf = (model) => engines.get(model.id) ?? engines.get(model.parent);
export const isLoaded = (model) => engineOf(model) !== undefined;

// Listing can take long on a server with many models, so the polling does not wait for it.
async function list() {
  [isStale, isListing] = [false, true];
  try {
    const models = (await call("v1/models")).data;
    for (const picker of Object.values(pickers)) picker.offer(models, isLoaded);
    const usable = Object.values(pickers).find((picker) => picker.models.length);
    if (!listed) suggestTab(usable?.tab ?? "models");
    drawRows(models.toSorted((a, b) => isLoaded(b) - isLoaded(a)));
    setText(byId("models-problem"), "");
  } catch (error) {
    isStale = true;
    setText(byId("models-problem"), `The models cannot be listed. ${error.message}`);
  }
  isListing = false;
}

function drawRows(models) {
  if (JSON.stringify(models) !== listed) {
    listed = JSON.stringify(models);
    rows = models.map(row);
    byId("model-list").replaceChildren(...rows.map(({ root }) => root));
  }
  drawStates();
}

function row(model) {
  const facts = [
    model.parent ? `Adapter for ${model.parent}` : (KINDS[model.tasks[0]] ?? model.tasks[0]),
    model.max_model_len && `up to ${counted(model.max_model_len, "token")}`,
  ];
  // A language model can embed too, but so poorly that the list does not suggest it.
  const suits = ({ task }) =>
    model.tasks[0] === "generate" ? task === "generate" : model.tasks.includes(task);
  const uses = Object.values(pickers).filter(suits);
  const state = element("p", "state");
  const about = element("p", "hint", facts.filter(Boolean).join(" · "));
  const text = element("div", "", element("h3", "", model.id), state, about);
  const buttons = element("div", "actions", ...uses.map((picker) => useButton(picker, model)));
  return { model, state, root: element("li", "", text, buttons) };
}

function useButton(picker, model) {
  const name = byId(`${picker.tab}-tab`).textContent;
  function use() {
    picker.choose(model.id);
    showTab(picker.tab);
    picker.select.focus();
  }
  return button(name, "", use, `${name} with ${model.id}`);
}

function drawStates() {
  for (const { model, state } of rows) {
    state.classList.toggle("loaded", isLoaded(model));
    setText(state, isLoaded(model) ? loadedState(engineOf(model)) : "Loads on first use");
  }
  const loaded = rows.filter(({ model }) => isLoaded(model)).length;
  const summary = `${counted(rows.length, "model")}, ${number(loaded)} loaded`;
  setText(
    byId("models-summary"),
    rows.length ? summary : "None yet. Download one with dunnock pull.",
  );
}

function loadedState(engine) {
  const { memory_bytes: bytes, unload_seconds: seconds } = engine;
  const requests = engine.waiting + engine.prefilling + engine.decoding;
  const parts = ["Loaded"];
  if (bytes)
    parts.push(
      `up to ${bytes < 1e9 ? `${number(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`}`,
    );
  if (requests) parts.push(counted(requests, "request"));
  else if (seconds !== null)
    parts.push(`unloads within ${counted(Math.ceil(seconds / 60) || 1, "minute")}`);
  return parts.join(" · ");
}

onServerAnswer((loaded, isBack) => {
  const isSame = loaded.length === engines.size && loaded.every(({ id }) => engines.has(id));
  engines = new Map(loaded.map((engine) => [engine.id, engine]));
  isStale ||= isBack || !isSame;
  if (isStale && !isListing) list();
  if (listed) drawStates();
});
// A model may have been downloaded in the meantime.
addEventListener("focus", () => (isStale = true));
byId("models-tab").addEventListener("click", () => (isStale = true));
