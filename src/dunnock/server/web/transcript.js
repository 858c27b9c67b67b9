// Draws a conversation's turns.
import { copyButton } from "./clipboard.js";
import { chosenAnswer } from "./conversation.js";
import { button, element, prose, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { picture } from "./pictures.js";

// After each drawing the page rests this many times as long, so one huge block cannot freeze it.
const REST = 4;
const SPOKEN_LENGTH = 2000; // A screen reader is given this much of an answer unasked.

class AnswerView {
  #text = new MarkdownView();
  #reasoning = new MarkdownView();
  #fold = element("details", "", element("summary", "", "Reasoning"), this.#reasoning.root);
  #model = element("h2");
  #note = element("span", "hint note");
  #isScheduled = false;

  constructor(answer, buttons) {
    this.answer = answer;
    const copy = copyButton("Copy answer", () => answer.text);
    const foot = element("div", "foot", element("div", "actions", copy, ...buttons), this.#note);
    this.root = element("div", "answer", this.#model, this.#fold, this.#text.root, foot);
    this.finish();
  }

  wait(reason) {
    this.root.ariaBusy = "true";
    setText(this.#note, reason);
  }

  grow() {
    if (this.#isScheduled) return;
    this.#isScheduled = true;
    requestAnimationFrame(() => {
      if (this.root.ariaBusy === "false") return;
      const started = performance.now();
      this.#draw("grow", "Writing…");
      const rest = () => setTimeout(wake, REST * (performance.now() - started));
      const length = this.#length;
      const wake = () => {
        this.#isScheduled = false;
        if (this.#length > length) this.grow();
      };
      setTimeout(rest); // This runs after the browser's layout, which is part of the cost.
    });
  }

  finish() {
    this.root.ariaBusy = "false";
    this.#draw("finish", this.answer.note);
  }

  get spokenText() {
    const text = this.#text.root.innerText;
    const more = text.length > SPOKEN_LENGTH ? "… The rest is in the conversation." : "";
    return `${text.slice(0, SPOKEN_LENGTH)}${more}\n${this.answer.note}`;
  }

  get #length() {
    return this.answer.text.length + this.answer.reasoning.length;
  }

  #draw(how, note) {
    setText(this.#model, this.answer.model);
    setText(this.#note, note);
    this.#fold.hidden = !this.answer.reasoning;
    this.#reasoning[how](this.answer.reasoning);
    this.#text[how](this.answer.text);
  }
}

export class Transcript {
  #views = [];

  // `actions` has edit(index), regenerate() and choose(indexOfAnswer).
  constructor(root, actions) {
    Object.assign(this, { root, actions });
  }

  get lastAnswer() {
    return this.#views.at(-1).answer;
  }

  // Turns that are already drawn stay as they are.
  show(turns) {
    let same = 0;
    while (same < turns.length && this.#views[same]?.turn === turns[same]) same++;
    for (const view of this.#views.splice(same)) view.root.remove();
    for (const turn of turns.slice(same)) {
      this.#views.push(this.#view(turn, this.#views.length));
      this.root.append(this.#views.at(-1).root);
    }
  }

  markEdited(index) {
    this.#views.forEach((view, each) => view.root.classList.toggle("edited", each === index));
  }

  #view(turn, index) {
    const message = element("div", "user", prose("div", "text", turn.text));
    if (turn.pictures.length)
      message.prepend(element("div", "pictures", ...turn.pictures.map(picture)));
    const edit = button(
      "Edit",
      "quiet when-idle",
      () => this.actions.edit(index),
      `Edit message ${index + 1}`,
    );
    const question = element("div", "question", element("h2", "unseen", "You"), message, edit);
    const again = button("Regenerate", "quiet when-idle when-last", this.actions.regenerate);
    const answer = new AnswerView(chosenAnswer(turn), [again, ...this.#pager(turn)]);
    return { turn, answer, root: element("article", "turn", question, answer.root) };
  }

  #pager({ answers: { length }, chosen }) {
    if (length === 1) return [];
    const step = (text, label, by) => {
      const move = () => {
        this.actions.choose((chosen + by + length) % length);
        this.lastAnswer.root.querySelector(`[aria-label="${label}"]`).focus();
      };
      return button(text, "quiet", move, label);
    };
    const parts = [
      step("‹", "Previous answer", -1),
      `${chosen + 1} of ${length}`,
      step("›", "Next answer", 1),
    ];
    return [element("span", "pager hint when-idle when-last", ...parts)];
  }
}
