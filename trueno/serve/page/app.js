// The chat page: which chat is open, and what happens when its user acts.

import { button, byId, element } from "./dom.js";
import { questionView, replyView, sendOnEnter } from "./messages.js";
import { contentOf, dataUrl, thumbnails } from "./pictures.js";
import { answer, chatModels } from "./server.js";
import { deleteChat, newChat, saveChat, savedChats } from "./storage.js";

const MILLISECONDS_BETWEEN_DRAWINGS = 50;
const NEAR_THE_END_PIXELS = 60;

let chat;
let models = [];
// Aborts the reply that is arriving, if one is.
let arriving = null;
// The pictures that go with the next message.
let attached = [];

function open(chosen) {
  arriving?.abort();
  chat = chosen;
  history.replaceState(null, "", `#${chat.id}`); // So that a reload comes back to it.
  byId("system").value = chat.system;
  byId("temperature").value = chat.temperature;
  expand("show-chats", false);
  showError(null);
  showModels();
  showMessages();
  showChats();
  byId("question").focus();
}

// Makes `messages` the conversation, and has the model reply to it.
async function continueFrom(messages) {
  arriving?.abort();
  const controller = (arriving = new AbortController());
  const [asked, before] = [chat, chat.messages];
  const reply = { role: "assistant", content: "", reasoning: "", model: chat.model };
  const fields = requestFor(messages);
  asked.messages = [...messages, reply];
  showError(null);
  showProgress("Waiting for the model…");
  const update = showMessages();
  byId("question").focus();
  try {
    await receive(fields, controller.signal, reply, () => followingTheEnd(() => update(true)));
  } catch (error) {
    reply.ending = "stopped";
    if (error.name !== "AbortError") showError(error.message);
  }
  if (arriving === controller) {
    arriving = null;
    showProgress("");
  }
  if (asked.messages.at(-1) !== reply) return; // An edit or a retry has replaced it.
  // A retry that fails must not cost the turns that it was to replace.
  const hasFailed = reply.ending === "stopped" && !reply.content && !reply.reasoning;
  const isRetry = messages.every((message, index) => message === before[index]);
  if (hasFailed && isRetry) {
    asked.messages = before;
    if (asked === chat) showMessages();
  } else if (asked === chat) {
    followingTheEnd(() => update(false));
  }
  save(asked);
  refreshModels(); // A model's context is known once it is loaded.
}

function requestFor(messages) {
  const system = chat.system.trim() ? [{ role: "system", content: chat.system }] : [];
  const said = messages.filter((message) => message.content || message.pictures?.length);
  const turns = said.map((message) => ({ role: message.role, content: contentOf(message) }));
  const temperature = chat.temperature === "" ? undefined : Number(chat.temperature);
  return { model: chat.model, messages: [...system, ...turns], temperature };
}

// Fills `reply` from the server's stream, and calls `draw` now and then.
async function receive(fields, signal, reply, draw) {
  let firstArrival;
  let drawing = null;
  try {
    for await (const { choices, usage } of answer(fields, signal)) {
      const { delta, finish_reason } = choices[0] ?? {};
      reply.content += delta?.content ?? "";
      reply.reasoning += delta?.reasoning_content ?? "";
      reply.ending = finish_reason ?? reply.ending;
      if (!firstArrival && (reply.content || reply.reasoning)) {
        firstArrival = performance.now();
        showProgress("Writing…");
      }
      if (usage) {
        const seconds = (performance.now() - firstArrival) / 1000;
        reply.tokens = usage.completion_tokens;
        reply.tokensPerSecond = seconds > 0 ? Math.max(reply.tokens - 1, 0) / seconds : 0;
        reply.contextUsed = usage.total_tokens;
      }
      drawing ??= setTimeout(() => {
        drawing = null;
        draw();
      }, MILLISECONDS_BETWEEN_DRAWINGS);
    }
  } finally {
    clearTimeout(drawing);
  }
}

function save(changed) {
  try {
    if (changed.messages.length) saveChat(changed);
  } catch {
    showError("The browser's storage is full, so this chat is not saved. Delete some older chats.");
  }
  showChats();
}

// Returns the function that updates the last reply.
function showMessages() {
  let updateLast;
  const views = chat.messages.map((message, index) => {
    const earlier = chat.messages.slice(0, index);
    if (message.role === "user") {
      return questionView(message, (content) => continueFrom([...earlier, { ...message, content }]));
    }
    const { view, update } = replyView(message, () => continueFrom(earlier));
    const isArriving = arriving !== null && !arriving.signal.aborted;
    update(isArriving && index === chat.messages.length - 1);
    updateLast = update;
    return view;
  });
  byId("messages").replaceChildren(...views);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  return updateLast;
}

// Keeps the end in view while `change` adds to it, unless the reader has scrolled away.
function followingTheEnd(change) {
  const scroller = byId("scroller");
  const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  change();
  if (below < NEAR_THE_END_PIXELS) scroller.scrollTop = scroller.scrollHeight;
}

function showChats() {
  const items = savedChats().map((saved) => {
    const title = saved.messages[0].content.slice(0, 80) || "A picture";
    const isOpen = saved.id === chat.id;
    const remove = () => {
      if (!confirm(`Delete the chat "${title}"?`)) return;
      deleteChat(saved);
      if (isOpen) {
        chat.messages = []; // Or a reply that is still arriving would save it again.
        open(newChat(chat));
      }
      showChats();
    };
    const name = button(title, () => open(isOpen ? chat : saved), { ariaCurrent: String(isOpen) });
    return element("li", {}, name, button("×", remove, { ariaLabel: `Delete the chat ${title}` }));
  });
  byId("chats").replaceChildren(...items);
}

async function refreshModels() {
  try {
    models = await chatModels();
    if (!models.length) showError("This server has no chat model. Add one with: trueno pull MODEL");
  } catch (error) {
    showError(error.message);
  }
  showModels();
}

function showModels() {
  const model = models.find(({ id }) => id === chat.model) ?? models[0];
  chat.model = model?.id ?? chat.model;
  byId("model").replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
  byId("model").value = chat.model;
  const used = chat.messages.findLast((message) => message.contextUsed)?.contextUsed ?? 0;
  const limit = model?.max_model_len;
  const text = limit ? `Context: ${used.toLocaleString()} of ${limit.toLocaleString()} tokens` : "";
  byId("context").textContent = text;
}

function showProgress(text) {
  byId("status").textContent = text;
  byId("send").hidden = text !== "";
  byId("stop").hidden = text === "";
}

function showError(text) {
  byId("error").hidden = !text;
  byId("error").textContent = text;
}

// Opens or closes the panel that a button controls.
function expand(id, isOpen = byId(id).ariaExpanded !== "true") {
  byId(id).ariaExpanded = String(isOpen);
  byId(byId(id).getAttribute("aria-controls")).classList.toggle("expanded", isOpen);
}

function ask() {
  const content = byId("question").value.trim();
  if (!(content || attached.length) || arriving) return;
  const question = { role: "user", content, ...(attached.length && { pictures: attached }) };
  byId("question").value = "";
  showAttached([]);
  continueFrom([...chat.messages, question]);
}

async function attach(files) {
  try {
    for (const file of files) {
      const picture = await dataUrl(file);
      showAttached([...attached, picture]);
    }
  } catch (error) {
    showError(error.message);
  }
  byId("question").focus();
}

function showAttached(pictures) {
  attached = pictures;
  const remove = (index) => showAttached(attached.toSpliced(index, 1));
  byId("attached").replaceChildren(...thumbnails(attached, remove));
}

function takeFiles(event) {
  const { files, types } = event.clipboardData ?? event.dataTransfer;
  // Text that is copied from a document often comes with a picture of itself.
  if (!files.length || (event.type === "paste" && types.includes("text/rtf"))) return;
  event.preventDefault();
  attach([...files]);
}

for (const setting of ["model", "system", "temperature"]) {
  byId(setting).addEventListener("input", () => {
    chat[setting] = byId(setting).value;
    if (setting === "model") showModels();
    save(chat);
  });
}
sendOnEnter(byId("question"), ask);
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", () => {
  attach([...byId("files").files]);
  byId("files").value = "";
});
addEventListener("paste", takeFiles);
addEventListener("drop", takeFiles);
addEventListener("dragover", (event) => event.preventDefault()); // Or nothing can be dropped.
byId("stop").addEventListener("click", () => arriving?.abort());
byId("new-chat").addEventListener("click", () => open(newChat(chat)));
byId("show-chats").addEventListener("click", () => expand("show-chats"));
byId("show-settings").addEventListener("click", () => expand("show-settings"));
addEventListener("keydown", (event) => event.key === "Escape" && arriving?.abort());
addEventListener("storage", showChats); // Another tab has changed them.
addEventListener("pagehide", () => {
  if (!arriving) return;
  chat.messages.at(-1).ending = "stopped";
  save(chat);
});

const saved = savedChats();
open(saved.find(({ id }) => `#${id}` === location.hash) ?? newChat(saved[0]));
refreshModels();
