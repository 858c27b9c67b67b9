// The tabs, and the engine's pane. That stands beside them, or takes their place on a narrow screen.
import { byId } from "./dom.js";
import { recall, remember } from "./storage.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const nameOf = (tab) => tab.getAttribute("aria-controls");
const narrow = matchMedia("(max-width: 56rem)");
const toggle = byId("engine-toggle");

let chosen = recall("tab", "");

function display(name) {
  for (const tab of tabs) {
    const isShown = nameOf(tab) === name;
    tab.setAttribute("aria-selected", isShown);
    tab.tabIndex = isShown ? 0 : -1;
    byId(nameOf(tab)).hidden = !isShown;
  }
}

function showEngine(isShown) {
  byId("engine").hidden = !isShown;
  toggle.setAttribute("aria-expanded", isShown);
}

export function showTab(name) {
  remember("tab", (chosen = name));
  display(name);
  if (narrow.matches) showEngine(false);
}

// This applies only until the user has chosen a tab.
export function suggestTab(name) {
  if (!chosen) display(name);
}

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => showTab(nameOf(tab)));
  tab.addEventListener("keydown", (event) => {
    const next = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 };
    if (!(event.key in next) || event.altKey) return;
    event.preventDefault();
    tabs.at(next[event.key]).click();
    tabs.at(next[event.key]).focus();
  });
});
toggle.addEventListener("click", () => {
  showEngine(byId("engine").hidden);
  if (!narrow.matches) remember("engine", !byId("engine").hidden);
});

const fitEngine = () => showEngine(!narrow.matches && recall("engine", true));
narrow.addEventListener("change", fitEngine);
fitEngine();
if (!tabs.map(nameOf).includes(chosen)) chosen = "";
display(chosen || "chat");
