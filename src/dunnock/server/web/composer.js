// The box in which a message is written or edited, and its draft.
//
// A draft is { text, pictures, editing }. While an old message is edited, `editing` is
// { chat, index, aside }: which message that is, and the draft that has made way for it.
import { button, byId, element, isComposing } from "./dom.js";
import { addPicture, picture } from "./pictures.js";
import { recall, remember } from "./storage.js";

const EMPTY = { text: "", pictures: [], editing: null };
// An on-screen keyboard has no Shift+Enter, so there Enter starts a line and the button sends.
const touchScreen = matchMedia("(pointer: coarse) and (hover: none)");

function joined(first, second) {
  const text = [first.text, second.text].filter(Boolean).join("\n");
  return { text, pictures: [...first.pictures, ...second.pictures], editing: null };
}

function isDraft(draft) {
  const hasParts = typeof draft?.text === "string" && Array.isArray(draft.pictures);
  return hasParts && (!draft.editing || isDraft(draft.editing.aside));
}

export class Composer {
  #pictures = [];
  #editing = null;
  #held = null; // A message that has been sent still counts as a draft until its answer begins.
  #reading = Promise.resolve();

  // `handlers` has send(), report(error) and markEdited(index).
  constructor(form, handlers) {
    Object.assign(this, { form, handlers, field: form.elements.message });
    const stored = recall("draft", EMPTY);
    this.#draw(isDraft(stored) ? stored : EMPTY);
    this.#listenForText();
    this.#listenForPictures();
  }

  get draft() {
    return { text: this.field.value, pictures: this.#pictures, editing: this.#editing };
  }

  // On a phone, the focus would bring up the keyboard over the answer.
  focus() {
    (touchScreen.matches ? byId("log") : this.field).focus();
  }

  hold() {
    this.#held = this.draft;
    this.#set(this.#editing?.aside ?? EMPTY);
  }

  release() {
    this.#held = null;
    this.#save();
  }

  handBack() {
    const draft = this.#withHeld();
    this.#held = null;
    this.#set(draft);
  }

  edit({ text, pictures }, chat, index) {
    this.#set({
      text,
      pictures,
      editing: { chat, index, aside: this.#editing?.aside ?? this.draft },
    });
    this.field.focus();
  }

  cancelEdit() {
    if (!this.#editing) return;
    this.#set(this.#editing.aside);
    this.focus();
  }

  // Turns an edit into an ordinary draft, for when its conversation is left.
  detachEdit() {
    if (this.#editing) this.#set(joined(this.draft, this.#editing.aside));
  }

  #withHeld() {
    const held = this.#held;
    if (!held) return this.draft;
    return held.editing
      ? { ...held, editing: { ...held.editing, aside: this.draft } }
      : joined(held, this.draft);
  }

  #save() {
    remember("draft", this.#withHeld());
  }

  #set(draft) {
    this.#draw(draft);
    this.#save();
    this.handlers.markEdited(this.#editing?.index);
  }

  #draw({ text, pictures, editing }) {
    if (this.field.value !== text) this.field.value = text;
    [this.#pictures, this.#editing] = [pictures, editing];
    byId("editing").hidden = !editing;
    byId("attached").replaceChildren(...pictures.map((id, index) => this.#thumbnail(id, index)));
  }

  #thumbnail(id, index) {
    const remove = () => {
      this.#set({ ...this.draft, pictures: this.#pictures.toSpliced(index, 1) });
      this.focus();
    };
    return element(
      "span",
      "",
      picture(id, index),
      button("×", "", remove, `Remove picture ${index + 1}`),
    );
  }

  #attach(files) {
    const read = async (file) => {
      if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not a picture.`);
      const id = await addPicture(file);
      this.#set({ ...this.draft, pictures: [...this.#pictures, id] });
    };
    for (const file of [...files]) {
      this.#reading = this.#reading.then(() => read(file)).catch(this.handlers.report);
    }
  }

  #listenForText() {
    this.field.addEventListener("input", () => this.#save());
    this.field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      if (touchScreen.matches && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
    this.form.addEventListener("submit", async (event) => {
      event.preventDefault();
      await this.#reading;
      if (this.field.value.trim() || this.#pictures.length) this.handlers.send();
    });
    byId("cancel-edit").addEventListener("click", () => this.cancelEdit());
  }

  #listenForPictures() {
    const { attach, files } = this.form.elements;
    attach.addEventListener("click", () => files.click());
    files.addEventListener("change", () => {
      this.#attach(files.files);
      files.value = ""; // Otherwise the same file could not be chosen again.
      this.field.focus();
    });
    this.field.addEventListener("paste", (event) => {
      // A spreadsheet copies its cells as a picture too, and then their text is what is meant.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#attach(files);
    });
    // A drop counts anywhere on the page, since a browser would otherwise leave it to show the file.
    for (const name of ["dragover", "drop"]) {
      document.addEventListener(name, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        if (name === "drop" && this.form.checkVisibility()) this.#attach(event.dataTransfer.files);
      });
    }
  }
}
