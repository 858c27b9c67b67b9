// The dialog that lists the saved chats.
import { Conversation } from "./conversation.js";
import { button, byId, element, prose } from "./dom.js";
import { dropPictures } from "./pictures.js";
import { retryRemembered } from "./storage.js";

const DATE = { dateStyle: "medium", timeStyle: "short" };
const DOWNLOAD_MS = 60000;
const dialog = byId("history");

function download(chat) {
  const href = URL.createObjectURL(new Blob([chat.toMarkdown()], { type: "text/markdown" }));
  const name =
    chat.title
      .replace(/[^\p{L}\p{N}]+/gu, " ")
      .trim()
      .slice(0, 40) || "chat";
  Object.assign(element("a"), { href, download: `${name}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

// `owner` has current(), open(id), and leave(id), which closes that chat if it is the open one.
export function offerHistory(owner) {
  async function remove(id, title) {
    if (!confirm(`Delete “${title}”?`)) return;
    await owner.leave(id);
    const pictures = Conversation.open(id)?.turns.flatMap((turn) => turn.pictures) ?? [];
    Conversation.delete(id);
    Conversation.retryUnsaved();
    retryRemembered();
    await dropPictures(pictures);
    draw();
    byId("close-history").focus();
  }

  function row({ id, chat }) {
    const title = chat?.title ?? "A chat that this version cannot read";
    const deleting = button("Delete", "quiet", () => remove(id, title), `Delete ${title}`);
    if (!chat) return element("li", "", element("p", "hint", title), deleting);
    const when = chat.isUnsaved
      ? "Not saved"
      : new Date(chat.updated).toLocaleString(undefined, DATE);
    const opening = button(prose("span", "", title), "title", () => {
      dialog.close();
      owner.open(id);
    });
    opening.append(element("span", "hint", when));
    opening.setAttribute("aria-current", id === owner.current().id);
    const saving = button("Download", "quiet", () => download(chat), `Download ${title}`);
    return element("li", "", opening, saving, deleting);
  }

  function draw() {
    const entries = Conversation.ids().map((id) => ({ id, chat: Conversation.open(id) }));
    entries.sort((a, b) => (b.chat?.updated ?? 0) - (a.chat?.updated ?? 0));
    byId("chats").replaceChildren(...entries.map(row));
  }

  byId("history-toggle").addEventListener("click", () => {
    draw();
    dialog.showModal();
  });
  byId("close-history").addEventListener("click", () => dialog.close());
  dialog.addEventListener("click", (event) => {
    if (event.target === dialog) dialog.close(); // Only the backdrop is the dialog itself.
  });
}
