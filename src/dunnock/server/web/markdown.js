// markdown-it only parses. Its tokens become elements here, so no text is ever read as HTML.
import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import markdownIt from "./vendor/markdown-it.esm.min.mjs";

const parser = markdownIt({ html: false, linkify: true });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.linkify.set({ fuzzyLink: false }); // Otherwise a file such as main.py would be a link.

// The page's own headings take the first two levels.
const HEADINGS = { h1: "h3", h2: "h4", h3: "h5", h4: "h6", h5: "h6", h6: "h6" };
// More text can still change the last block, or join it to the one before, as "2" becomes "2.".
const OPEN_BLOCKS = 2;

export class MarkdownView {
  root = element("div", "markdown");
  #settledLength = 0; // The text up to here is drawn for good, as #settledBlocks elements.
  #settledBlocks = 0;

  // Draws a text that is still growing. Only its last blocks are parsed again.
  grow(text) {
    const tail = text.slice(this.#settledLength);
    const blocks = parse(tail);
    patchChildren(
      this.root,
      blocks.map((block) => block.node),
      this.#settledBlocks,
    );
    if (blocks.length <= OPEN_BLOCKS) return;
    this.#settledLength += startOfLine(tail, blocks.at(-OPEN_BLOCKS).line);
    this.#settledBlocks += blocks.length - OPEN_BLOCKS;
  }

  // Draws a whole text, in which a link may use a definition from anywhere.
  finish(text) {
    patchChildren(
      this.root,
      parse(text).map((block) => block.node),
    );
  }
}

function startOfLine(text, line) {
  const lineEnd = /\r\n?|\n/g;
  for (let passed = 0; passed < line; passed++) lineEnd.exec(text);
  return lineEnd.lastIndex;
}

// Gives each top-level block's element and first line.
function parse(text) {
  const tokens = parser.parse(text, {});
  const starts = tokens.filter((token) => token.level === 0 && token.nesting >= 0);
  return [...build(tokens, element("div")).children].map((node, index) => {
    node.dir ||= "auto";
    return { node, line: starts[index].map[0] };
  });
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens) {
    if (token.hidden) continue; // The items of a tight list have no paragraphs.
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(token.children, open.at(-1));
    else open.at(-1).append(leaf(token, open.at(-1)));
  }
  return root;
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const made = element(HEADINGS[token.tag] ?? token.tag);
  if (token.attrGet("start") !== null) made.start = token.attrGet("start");
  const alignment = /left|center|right/.exec(token.attrGet("style"));
  if (alignment) made.className = alignment[0];
  return made;
}

function leaf(token, parent) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return Object.assign(element("code", "", token.content), { dir: "ltr" });
    case "softbreak":
    case "hardbreak":
      return element("br");
    case "hr":
      return element("hr");
    case "image": {
      // Loading a picture would tell its host what the model wrote in the address.
      const name = `Picture: ${token.content || token.attrGet("src")}`;
      return parent.closest("a") ? name : link(token.attrGet("src"), name);
    }
    default:
      return token.content;
  }
}

function link(href, ...children) {
  if (!href) return element("span", "", ...children);
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(element("a", "", ...children), attributes);
}

function codeBlock(code, language) {
  const shownCode = (pressed) => pressed.closest(".code").querySelector("code").textContent;
  const bar = element(
    "div",
    "bar",
    element("span", "hint", language),
    copyButton("Copy code", shownCode),
  );
  const text = Object.assign(element("pre", "", element("code", "", code)), { tabIndex: 0 });
  return Object.assign(element("div", "code", bar, text), { dir: "ltr" });
}

// Changes as little as it can, so that a selection, the focus and a click under way all survive.
function patchChildren(parent, wanted, start = 0) {
  let old = parent.childNodes[start];
  for (const node of wanted) {
    const next = old?.nextSibling;
    if (old) patch(old, node);
    else parent.append(node);
    old = next;
  }
  while (parent.childNodes.length > start + wanted.length) parent.lastChild.remove();
}

function patch(old, node) {
  if (old.isEqualNode(node)) return;
  if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
    old.appendData(node.data.slice(old.length));
  } else if (!old.cloneNode().isEqualNode(node.cloneNode())) {
    old.replaceWith(node);
  } else if (old.tagName !== "BUTTON") {
    patchChildren(old, [...node.childNodes]); // A button is left alone, as it may say "Copied".
  }
}
