// The place in a panel where an error is shown, with buttons for the ways out.
import { UNREACHABLE } from "./api.js";
import { onServerAnswer } from "./connection.js";
import { element, prose } from "./dom.js";

export class ProblemView {
  #isUnreachable = false;

  constructor(root) {
    this.root = root;
    onServerAnswer(() => {
      if (this.#isUnreachable)
        this.inform("The connection was lost, but the server answers now. Try again.");
    });
  }

  show({ message, code }, ...buttons) {
    this.#isUnreachable = code === UNREACHABLE;
    this.root.replaceChildren(element("div", "error", prose("p", "", message), ...buttons));
  }

  inform(message) {
    this.#isUnreachable = false;
    this.root.replaceChildren(element("p", "notice", message));
  }

  clear() {
    this.#isUnreachable = false;
    this.root.replaceChildren();
  }
}
