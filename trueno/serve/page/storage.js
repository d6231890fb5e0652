// Keeps chats in the browser. Each has an entry of its own, so that tabs don't overwrite each other's.
//
// A chat is {version: 1, id, changed, model, system, temperature, messages}. A message is {role,
// content}. A user's may also have {pictures}, and an assistant's {reasoning, model, ending, tokens,
// tokensPerSecond, contextUsed}.

const PREFIX = "trueno.chat.";

export function newChat(like) {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 6);
  const { model = "", system = "", temperature = "" } = like ?? {};
  return { version: 1, id, changed: Date.now(), model, system, temperature, messages: [] };
}

// The newest comes first.
export function savedChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  return keys.flatMap(read).sort((a, b) => b.changed - a.changed);
}

export function saveChat(chat) {
  chat.changed = Date.now();
  localStorage.setItem(PREFIX + chat.id, JSON.stringify(chat));
}

export function deleteChat(chat) {
  localStorage.removeItem(PREFIX + chat.id);
}

// A damaged entry must not hide the others.
function read(key) {
  try {
    const chat = JSON.parse(localStorage.getItem(key));
    return chat.messages.length ? [chat] : [];
  } catch {
    return [];
  }
}
