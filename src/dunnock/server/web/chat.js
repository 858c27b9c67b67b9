// The Chat tab: which conversation is open, and what each action does to it.
import { receive } from "./answering.js";
import { TOO_LONG } from "./api.js";
import { Composer } from "./composer.js";
import { chosenAnswer, Conversation } from "./conversation.js";
import { announce, button, byId, counted, isComposing } from "./dom.js";
import { follow } from "./following.js";
import { offerHistory } from "./history.js";
import { isLoaded, pickers } from "./models.js";
import { ProblemView } from "./problems.js";
import { readSettings } from "./settings.js";
import { recall, remember } from "./storage.js";
import { Transcript } from "./transcript.js";

const SAVE_MS = 2000; // An answer under way is saved this often, in case the browser dies.

const picker = pickers.chat;
const buttons = byId("composer").elements;
const problem = new ProblemView(byId("chat-problem"));
const toEnd = follow(byId("log"), byId("turns"), byId("jump"));
const transcript = new Transcript(byId("turns"), { edit, regenerate, choose });
const composer = new Composer(byId("composer"), {
  send,
  report: (error) => problem.show(error),
  markEdited: (index) => transcript.markEdited(index),
});

let chat = Conversation.open(recall("open", "")) ?? new Conversation();
let running = null; // While an answer is under way, this is { controller, hasBegun, ended }.

function draw() {
  const { editing } = composer.draft;
  if (editing && !(editing.chat === chat.id && editing.index in chat.turns)) composer.detachEdit();
  transcript.show(chat.turns);
  transcript.markEdited(composer.draft.editing?.index);
}

function save() {
  const { id } = chat;
  chat.save();
  remember("open", chat.id);
  if (chat.id !== id) {
    problem.inform("Another tab changed this chat too. Both versions are kept, under Chats.");
  }
}

function setRunning(run) {
  running = run;
  if (document.activeElement === buttons.stop) composer.focus();
  buttons.stop.hidden = !run;
  buttons.send.setAttribute("aria-disabled", run !== null);
  byId("chat").classList.toggle("busy", run !== null);
}

// Asks for a new answer to `turn`, in the place of the turns from `index` on.
function start(index, turn, isDraft) {
  const settings = running || !picker.model ? null : readSettings();
  if (!settings) return;
  const answer = { model: picker.value, text: "", reasoning: "", note: "Unfinished" };
  const asked = { ...turn, answers: [...turn.answers, answer], chosen: turn.answers.length };
  const turns = [...chat.turns.slice(0, index), asked];
  picker.choose(picker.value); // A default becomes the user's choice once it has been used.
  if (isDraft) composer.hold();
  if (document.activeElement !== composer.field) composer.focus();
  problem.clear();
  transcript.show(turns);
  transcript.lastAnswer.wait(isLoaded(picker.model) ? "Reading…" : "Loading the model…");
  toEnd();
  setRunning({ controller: new AbortController(), hasBegun: false });
  running.ended = run(turns, picker.model, settings);
}

// The conversation changes only once the answer begins. Until then, a stop or a fault costs nothing.
async function run(turns, model, settings) {
  const { signal } = running.controller;
  const view = transcript.lastAnswer;
  let saved = 0;

  function begin() {
    if (turns.length < chat.turns.length) {
      chat = new Conversation();
      problem.inform("The edit has started a new chat. The longer one is kept, under Chats.");
    }
    chat.turns = turns;
    running.hasBegun = true;
    checkpoint();
    composer.release();
  }
  function checkpoint() {
    save();
    saved = performance.now();
  }
  function onText() {
    if (!running.hasBegun) begin();
    else if (performance.now() - saved > SAVE_MS) checkpoint();
    view.grow();
  }

  try {
    const onWarning = (warning) => problem.inform(`The server warns: ${warning}`);
    await receive(turns, model.id, settings, { signal, onText, onWarning });
    if (!running.hasBegun) begin();
  } catch (error) {
    view.answer.note = signal.aborted ? "Stopped" : "Failed";
    if (!signal.aborted) explain(error, model, turns);
  }
  const { hasBegun } = running;
  setRunning(null);
  view.finish();
  announce(view.spokenText);
  if (hasBegun) save();
  else composer.handBack();
  draw();
}

function explain(error, model, turns) {
  if (error.code !== TOO_LONG) return problem.show(error);
  const length = picker.models.find(({ id }) => id === model.id)?.max_model_len;
  const limit = length ? `${model.id} takes up to ${counted(length, "token")}. ` : "";
  if (turns.length === 1)
    return problem.show({ message: `This message is too long. ${limit}Shorten it.` });
  const earlier = turns
    .slice(0, -1)
    .map((turn) => turn.text + chosenAnswer(turn).text)
    .join("");
  const message =
    turns.at(-1).text.length > earlier.length
      ? `This message is too long. ${limit}Shorten it, or start a new chat.`
      : `This conversation is full. ${limit}Start a new chat.`;
  problem.show(
    { message },
    button("Start a new chat", "", () => open()),
  );
}

function send() {
  const { text, pictures, editing } = composer.draft;
  start(editing?.index ?? chat.turns.length, { text, pictures, answers: [] }, true);
}

function edit(index) {
  composer.edit(chat.turns[index], chat.id, index);
}

function regenerate() {
  start(chat.turns.length - 1, chat.turns.at(-1), false);
}

function choose(chosen) {
  chat.turns = chat.turns.with(-1, { ...chat.turns.at(-1), chosen });
  save();
  draw();
  announce(transcript.lastAnswer.spokenText);
}

function stop() {
  running?.controller.abort();
  return running?.ended;
}

// With no id, this opens a new chat. The draft comes along either way.
async function open(id) {
  await stop();
  chat = (id && Conversation.open(id)) || new Conversation();
  remember("open", chat.id);
  if (chat.turns.length) picker.choose(chosenAnswer(chat.turns.at(-1)).model);
  problem.clear();
  draw();
  toEnd();
  composer.focus();
}

// An idle tab follows what another does to its chat. A busy one keeps its own version when it saves.
addEventListener("storage", () => {
  if (running || chat.isUnsaved || composer.draft.editing || !chat.hasChangedElsewhere) return;
  const theirs = Conversation.open(chat.id);
  if (theirs && !chat.isAncestorOf(theirs)) return save();
  const isSame = (turn, index) => JSON.stringify(turn) === JSON.stringify(chat.turns[index]);
  if (theirs)
    theirs.turns = theirs.turns.map((turn, index) =>
      isSame(turn, index) ? chat.turns[index] : turn,
    );
  else problem.inform("This chat was deleted in another tab.");
  chat = theirs ?? new Conversation();
  draw();
});
// The end of an answer under way would otherwise be lost in a reload.
addEventListener("pagehide", () => running?.hasBegun && save());
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || isComposing(event) || event.defaultPrevented) return;
  if (document.querySelector("dialog[open]")) return;
  if (running) stop();
  else if (event.target === composer.field) composer.cancelEdit();
});
buttons.stop.addEventListener("click", stop);
byId("new-chat").addEventListener("click", () => open());
offerHistory({ current: () => chat, open, leave: (id) => id === chat.id && open() });
draw();
