import { element } from "./dom.js";

// The pictures that wait in the composer. Each is a data URL of the file as it is.
export class Attachments {
  urls = [];
  #reading = Promise.resolve();

  constructor(list, report) {
    this.list = list;
    this.report = report;
  }

  add(files) {
    for (const file of files) {
      if (file.type.startsWith("image/")) this.#reading = this.#reading.then(() => this.#read(file));
      else this.report(`${file.name} is not a picture.`);
    }
  }

  // Resolves once every file that was added has been read.
  get ready() {
    return this.#reading;
  }

  set(urls) {
    this.urls = urls;
    this.list.replaceChildren(...urls.map((url, index) => this.#item(url, index)));
  }

  async #read(file) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => reader.addEventListener("loadend", resolve));
    if (reader.error) this.report(`${file.name} cannot be read.`);
    else this.set([...this.urls, reader.result]);
  }

  #item(url, index) {
    const remove = Object.assign(element("button", "", "×"), { type: "button" });
    remove.setAttribute("aria-label", `Remove picture ${index + 1}`);
    remove.addEventListener("click", () => {
      this.set(this.urls.toSpliced(index, 1));
      this.list.closest("form").elements.message.focus();
    });
    return element("span", "", picture(url, index), remove);
  }
}

export function picture(url, index) {
  return Object.assign(element("img"), { src: url, alt: `Picture ${index + 1}` });
}
