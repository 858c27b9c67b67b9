import { call } from "./api.js";
import "./chat.js";
import { element } from "./dom.js";
import { watchEngine } from "./engine.js";
import "./pooling.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => document.getElementById(tab.getAttribute("aria-controls"));

function select(chosen) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    panelOf(tab).hidden = tab !== chosen;
  }
}

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => select(tab));
  tab.addEventListener("keydown", (event) => {
    const next = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 };
    if (!(event.key in next) || event.altKey) return;
    event.preventDefault();
    select(tabs.at(next[event.key]));
    tabs.at(next[event.key]).focus();
  });
});

async function listModels() {
  const models = (await call("v1/models")).data;
  for (const panel of tabs.map(panelOf)) {
    const { task } = panel.dataset;
    const able = models.filter((model) => model.tasks.includes(task));
    able.sort((a, b) => a.tasks.indexOf(task) - b.tasks.indexOf(task)); // its specialists first
    const options = able.map(({ id }) => Object.assign(element("option", "", id), { value: id }));
    const chooser = panel.querySelector("select");
    for (const option of options) option.selected = option.value === chooser.value;
    chooser.replaceChildren(...options);
    panel.querySelector("form").hidden = able.length === 0;
    panel.querySelector(".missing").hidden = able.length > 0;
  }
  const usable = tabs.filter((tab) => !panelOf(tab).querySelector("form").hidden);
  if (usable.length && !usable.some((tab) => tab.tabIndex === 0)) select(usable[0]);
}

select(tabs[0]);
watchEngine(listModels);
