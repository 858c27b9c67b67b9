import { announce, button, element } from "./dom.js";

const CONFIRMATION_MS = 1500;

export function copyButton(label, textToCopy) {
  const made = button("Copy", "quiet", copy, label);
  let timer;
  async function copy() {
    made.textContent = (await write(textToCopy(made))) ? "Copied" : "Not copied";
    announce(made.textContent);
    clearTimeout(timer);
    timer = setTimeout(() => (made.textContent = "Copy"), CONFIRMATION_MS);
  }
  return made;
}

async function write(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that comes from another machine over plain HTTP has only the older way.
    const focused = document.activeElement;
    const field = Object.assign(element("textarea", "unseen"), { value: text, readOnly: true });
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    focused.focus();
    return isCopied;
  }
}
