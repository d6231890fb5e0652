// The elements of a user's question and of a model's reply.

import { button, copyButton, element } from "./dom.js";
import { markdown } from "./markdown.js";
import { thumbnails } from "./pictures.js";

const ENDINGS = { length: "Cut short", stopped: "Stopped" };

// `resend` gets the question's text once it has been edited.
export function questionView(message, resend) {
  const view = element("article", { className: "user", ariaLabel: "You" });
  const edit = button("Edit", showEditor);

  function showText() {
    const pictures = element("div", { className: "pictures" }, ...thumbnails(message.pictures));
    const text = element("p", { className: "text", hidden: !message.content }, message.content);
    view.replaceChildren(pictures, text, actions(edit));
  }

  function showEditor() {
    const editor = element("textarea", { value: message.content, ariaLabel: "Edited message" });
    const send = () => editor.value.trim() && resend(editor.value.trim());
    const cancel = () => {
      showText();
      edit.focus();
    };
    sendOnEnter(editor, send);
    editor.addEventListener("keydown", (event) => event.key === "Escape" && cancel());
    view.replaceChildren(editor, actions(button("Cancel", cancel), button("Send again", send)));
    editor.focus();
  }

  showText();
  return view;
}

// Returns the element, and a function that brings it up to date while the reply arrives.
export function replyView(message, retry) {
  const thoughts = element("div", { className: "text" });
  const summary = element("summary");
  const reasoning = element("details", {}, summary, thoughts);
  const content = element("div", { className: "markdown" });
  const footer = actions();
  const view = element("article", { className: "assistant", ariaLabel: "The model" });
  view.append(reasoning, content, footer);

  function update(isArriving) {
    view.ariaBusy = String(isArriving);
    reasoning.hidden = !message.reasoning;
    summary.textContent = isArriving && !message.content ? "Reasoning…" : "Reasoning";
    thoughts.textContent = message.reasoning ?? "";
    replaceChanged(content, markdown(message.content));
    if (isArriving) return;
    const facts = element("span", { className: "facts" }, factsOf(message));
    footer.replaceChildren(copyButton(message.content), button("Retry", retry), facts);
  }

  return { view, update };
}

// On a touch screen Enter starts a new line, since there is no Shift to hold.
export function sendOnEnter(field, send) {
  field.addEventListener("keydown", (event) => {
    const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
    if (event.key === "Enter" && hasKeyboard && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      send();
    }
  });
}

// Blocks that are already right stay in place, and with them the reader's selection.
function replaceChanged(parent, nodes) {
  const changed = nodes.findIndex((node, index) => !node.isEqualNode(parent.children[index]));
  const kept = changed < 0 ? nodes.length : changed;
  while (parent.children.length > kept) parent.lastChild.remove();
  parent.append(...nodes.slice(kept));
}

function factsOf({ model, ending, tokens, tokensPerSecond }) {
  const facts = [ENDINGS[ending], model];
  if (tokens) facts.push(`${tokens.toLocaleString()} tokens`);
  if (tokensPerSecond) facts.push(`${tokensPerSecond.toFixed(1)} tokens/s`);
  return facts.filter(Boolean).join(" · ");
}

const actions = (...children) => element("div", { className: "actions" }, ...children);
