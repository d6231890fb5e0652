// Builds the page's elements. Strings only ever become text nodes, so no text is read as HTML.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

export function copyButton(text) {
  const copy = button("Copy", async () => {
    await navigator.clipboard.writeText(text);
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  copy.hidden = !navigator.clipboard; // Browsers offer it only over HTTPS and on localhost.
  return copy;
}

export const byId = (id) => document.getElementById(id);
