// The choice of a model for one tab.
import { byId, element } from "./dom.js";
import { recall, remember } from "./storage.js";

export class ModelPicker {
  models = [];
  onChange = () => {};

  constructor(tab, task) {
    Object.assign(this, { tab, task, panel: byId(tab), wanted: recall(`model.${tab}`, "") });
    this.select = this.panel.querySelector(".picker select");
    this.select.addEventListener("change", () => this.choose(this.select.value));
  }

  get value() {
    return this.select.value;
  }

  get model() {
    return this.models.find((model) => model.id === this.value);
  }

  // Models that were made for the task come first, and of those a loaded one is the first choice.
  offer(models, isLoaded) {
    const rank = (model) => model.tasks.indexOf(this.task);
    const before = this.value;
    this.models = models.filter((model) => rank(model) >= 0).sort((a, b) => rank(a) - rank(b));
    const ids = this.models.map((model) => model.id);
    if (ids.join("\n") !== [...this.select.options].map((option) => option.value).join("\n")) {
      this.select.replaceChildren(...ids.map((id) => new Option(id, id)));
    }
    const ready = this.models.find((model) => rank(model) === 0 && isLoaded(model));
    this.select.value =
      [this.wanted, before, ready?.id, ids[0]].find((id) => ids.includes(id)) ?? "";
    this.panel.querySelector(".missing").hidden = ids.length > 0;
    this.panel.classList.toggle("modelless", ids.length === 0);
    if (this.value !== before) this.#changed();
  }

  choose(id) {
    if (!this.models.some((model) => model.id === id)) return;
    this.select.value = this.wanted = id;
    remember(`model.${this.tab}`, id);
    this.#changed();
  }

  // A <select> cuts a long name off, so it lies unseen over a copy of the name that can wrap.
  #changed() {
    const parts = this.value.split(/(?<=\/)/).map((part) => element("span", "", part));
    this.panel.querySelector(".picker .name").replaceChildren(...parts);
    this.onChange();
  }
}
