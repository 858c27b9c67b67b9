// The only way that the page makes elements. Strings become text nodes, never markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// A coloured box. Each of `shares` is a CSS length, as a part of its parent's.
export function box(className, shares) {
  const made = element("i", className);
  for (const [name, share] of Object.entries(shares)) made.style[name] = `${100 * share}%`;
  return made;
}

export function number(value) {
  return Math.round(value).toLocaleString("en");
}

export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}
