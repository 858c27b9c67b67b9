// The chat's settings. They stand outside the composer's form, so Enter in them sends nothing.
import { byId, setText } from "./dom.js";
import { keepField } from "./storage.js";

// These are text fields, because a number field drops a decimal comma and reads 0,7 as 7.
const NUMBERS = {
  temperature: { form: /^(\d+[.,]?\d*|[.,]\d+)$/, advice: "Give a number from 0 up, such as 0.7." },
  max_tokens: {
    form: /^0*[1-9]\d{0,8}$/,
    advice: "Give a whole number from 1 up, in digits alone.",
  },
};

const toggle = byId("settings-toggle");
const typed = (name) => byId(name).value.normalize("NFKC").trim(); // This narrows full-width digits.

function open(isOpen) {
  byId("settings").hidden = !isOpen;
  toggle.setAttribute("aria-expanded", isOpen);
}

function check(name) {
  const isValid = typed(name) === "" || NUMBERS[name].form.test(typed(name));
  byId(name).setAttribute("aria-invalid", !isValid);
  setText(byId(`${name}-advice`), isValid ? "" : NUMBERS[name].advice);
  return isValid;
}

// Settings outlive a reload, so their button shows when any is in force.
function markChanged() {
  const isChanged = ["system", ...Object.keys(NUMBERS)].some(typed);
  toggle.classList.toggle("changed", isChanged);
  toggle.title = isChanged ? "Some settings are in force" : "";
}

// Gives null if a field is wrong, after pointing the user to it.
export function readSettings() {
  const wrong = Object.keys(NUMBERS).filter((name) => !check(name));
  if (wrong.length) {
    open(true);
    byId(wrong[0]).focus();
    return null;
  }
  const value = (name) => (typed(name) ? Number(typed(name).replace(",", ".")) : undefined);
  return {
    system: byId("system").value.trim(),
    temperature: value("temperature"),
    max_tokens: value("max_tokens"),
  };
}

for (const name of ["system", ...Object.keys(NUMBERS)]) keepField(`settings.${name}`, byId(name));
for (const name of Object.keys(NUMBERS)) byId(name).addEventListener("change", () => check(name));
byId("settings").addEventListener("input", markChanged);
toggle.addEventListener("click", () => open(byId("settings").hidden));
markChanged();
