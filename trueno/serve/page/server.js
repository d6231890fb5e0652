// Talks to the server by the same routes as any other client, and asks for its key when it has one.

import { byId } from "./dom.js";

const KEY = "trueno.key";

export async function chatModels() {
  const { data } = await (await request("v1/models")).json();
  return data.filter((model) => model.kind === "generator");
}

// Yields the chunks of one streamed answer.
export async function* answer(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended in the middle of the answer.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function request(route, options = {}) {
  const key = localStorage.getItem(KEY);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(route, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey(key !== null))) return request(route, options);
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}

// Resolves to whether a key was entered.
async function askForKey(lastWasRefused) {
  const dialog = byId("key-dialog");
  byId("key-refused").hidden = !lastWasRefused;
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue) localStorage.setItem(KEY, byId("key").value.trim());
  return Boolean(dialog.returnValue);
}
