// Pictures that are pasted, dropped or chosen, as data URLs that a message can hold.

import { button, element } from "./dom.js";

// Models shrink larger ones anyway, and chats must fit in the browser's storage.
const LONGEST_SIDE = 2048;
const BYTES_KEPT_AS_THEY_ARE = 300_000;
const TYPES_THE_SERVER_READS = ["image/png", "image/jpeg", "image/webp"];

export async function dataUrl(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });
  const isSmall = file.size <= BYTES_KEPT_AS_THEY_ARE && TYPES_THE_SERVER_READS.includes(file.type);
  return isSmall ? asItIs(file) : shrunk(bitmap);
}

function asItIs(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: () => reject(reader.error) });
    reader.onload = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
}

function shrunk(bitmap) {
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // A JPEG has no transparency.
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

// With `remove`, each has a button that calls it with its index.
export function thumbnails(pictures = [], remove = null) {
  return pictures.map((src, index) => {
    const name = `Picture ${index + 1}`;
    const view = element("span", {}, element("img", { src, alt: name }));
    if (remove) view.append(button("×", () => remove(index), { ariaLabel: `Remove ${name}` }));
    return view;
  });
}

// A message's content as the server takes it.
export function contentOf({ content, pictures }) {
  if (!pictures?.length) return content;
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return [...parts, { type: "text", text: content }];
}
