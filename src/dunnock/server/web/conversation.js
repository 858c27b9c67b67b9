// Conversations, each stored under a key of its own.
//
// A turn is { text, pictures, answers, chosen }: a message, its pictures' ids, every answer that it
// has had, and the index of the one that counts. An answer is { model, text, reasoning, note }.
import { decode, erase, newId, noteOutcome, readText, storedKeys, write } from "./storage.js";

const KEY = "chat.";
const TITLE_LENGTH = 80;
const THIS_PAGE = newId();

const unsaved = new Map(); // Those that the browser refused last as long as the page does.

const areStrings = (...values) => values.every((value) => typeof value === "string");
const isAnswer = (answer) =>
  areStrings(answer?.model, answer?.text, answer?.reasoning, answer?.note);
const isTurn = (turn) =>
  areStrings(turn?.text) &&
  Array.isArray(turn.pictures) &&
  Array.isArray(turn.answers) &&
  turn.answers.every(isAnswer) &&
  turn.chosen in turn.answers;

export const chosenAnswer = (turn) => turn.answers[turn.chosen];

export class Conversation {
  id = newId();
  turns = [];
  updated = 0;
  #saves = {}; // This counts the saves that led to this version, for each page that made any.
  #stored = null; // This is the stored text as this tab last saw it.

  // Gives null for one that is missing or cannot be read.
  static open(id) {
    if (unsaved.has(id)) return unsaved.get(id);
    const text = readText(KEY + id);
    const { turns, updated, saves } = decode(text) ?? {};
    if (!Array.isArray(turns) || !turns.length || !turns.every(isTurn)) return null;
    const found = Object.assign(new Conversation(), { id, turns, updated });
    found.#saves = { ...saves };
    found.#stored = text;
    return found;
  }

  static ids() {
    const keys = storedKeys().filter((key) => key.startsWith(KEY));
    return [...new Set([...keys.map((key) => key.slice(KEY.length)), ...unsaved.keys()])];
  }

  static delete(id) {
    unsaved.delete(id);
    erase(KEY + id);
  }

  static retryUnsaved() {
    for (const conversation of [...unsaved.values()]) conversation.save();
  }

  get title() {
    return this.turns[0].text.trim().slice(0, TITLE_LENGTH) || "A picture";
  }

  get isUnsaved() {
    return unsaved.has(this.id);
  }

  get hasChangedElsewhere() {
    return readText(KEY + this.id) !== this.#stored;
  }

  // Web Storage has no locks, so a tab that saves in the same instant may not have seen this version.
  isAncestorOf(other) {
    return Object.entries(this.#saves).every(([page, count]) => other.#saves[page] >= count);
  }

  // What another tab has written is never overwritten: this version then takes a new id.
  save() {
    unsaved.delete(this.id);
    if (this.hasChangedElsewhere) {
      noteOutcome(KEY + this.id, null);
      if (readText(KEY + this.id) !== null) this.id = newId();
      this.#stored = null;
    }
    this.updated = Date.now();
    this.#saves[THIS_PAGE] = (this.#saves[THIS_PAGE] ?? 0) + 1;
    const text = write(KEY + this.id, {
      turns: this.turns,
      updated: this.updated,
      saves: this.#saves,
    });
    if (text === null) unsaved.set(this.id, this);
    else this.#stored = text;
  }

  toMarkdown() {
    const sections = this.turns.map((turn) => {
      const { model, text } = chosenAnswer(turn);
      return `## You\n\n${"[Picture]\n\n".repeat(turn.pictures.length)}${turn.text}\n\n## ${model}\n\n${text}\n`;
    });
    return sections.join("\n");
  }
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});
