// The only way that the page makes elements. Strings become text nodes, never markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const byId = (id) => document.getElementById(id);

// Text from a user or a model, which may run from right to left.
export function prose(tag, className, ...children) {
  return Object.assign(element(tag, className, ...children), { dir: "auto" });
}

// `label` is for a screen reader, where the text alone does not say what the button acts on.
export function button(text, className, onClick, label) {
  const made = Object.assign(element("button", className, text), { type: "button" });
  if (label) made.setAttribute("aria-label", label);
  made.addEventListener("click", onClick);
  return made;
}

// A coloured box. Each of `shares` is a CSS length, as a part of its parent's.
export function box(className, shares) {
  const made = element("i", className);
  for (const [name, share] of Object.entries(shares)) made.style[name] = `${100 * share}%`;
  return made;
}

// Setting the same text again would make a screen reader repeat it, and would drop a selection.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

// Has a screen reader say `text`.
export function announce(text) {
  byId("announcement").replaceChildren(element("p", "", text));
}

// Safari ends a composition before it sends the key that confirmed it, and marks that key with 229.
export function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}

export function number(value) {
  return Math.round(value).toLocaleString("en");
}

export function duration(ms) {
  return ms < 1000 ? `${number(ms)}\u00a0ms` : `${(ms / 1000).toFixed(1)}\u00a0s`;
}

export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}
