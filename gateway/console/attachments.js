// Which files a prompt can carry. A file is judged when it is chosen, by the limits of the server.
//
// An attachment is `{type, media_type, name, size, key}`. `size` counts bytes, and `key` finds its content.

import { RpcError } from "./connection.js";
import { keepFile, readFile } from "./files.js";

export const LIMITS = { count: 20, image: 3.75 * 2 ** 20, images: 6 * 2 ** 20, all: 10.5 * 2 ** 20 };
const SNIFFED_BYTES = 4096;
const TAKEN = "Attach PNG, JPEG, GIF or WebP images, PDFs or text.";
const SIGNATURES = {
  "image/png": /^\x89PNG/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/gif": /^GIF8[79]a/,
  "image/webp": /^RIFF....WEBP/s,
  "application/pdf": /^%PDF-/,
};
const UTF_16 = /^(\xff\xfe|\xfe\xff)/;

/** Throws an error that names the file, and says why it cannot join the `others`. */
export async function attach(file, others) {
  const { name, size } = file;
  const unreadable = () => Promise.reject(new Error(`${name} cannot be read.`));
  const start = await file.slice(0, SNIFFED_BYTES).arrayBuffer().catch(unreadable);
  const media_type = mediaType(file, String.fromCharCode(...new Uint8Array(start)));
  const attachment = { type: media_type.startsWith("image/") ? "image" : "file", media_type, name, size };
  checkRoom(attachment, others);
  return { ...attachment, key: keepFile(name, await base64(file).catch(unreadable)) };
}

/** The attachments of a prompt in the transcript, to send again. */
export function attachmentsOf({ images = [], files = [] }) {
  return [...images, ...files].map(({ type, media_type, data, name = `${type}.${media_type.split("/")[1]}` }) => {
    return { type, media_type, name, size: (data.length * 3) / 4, key: keepFile(name, data) };
  });
}

/** The parameters `images` and `files` of a prompt. */
export async function partsOf(attachments) {
  const parts = { images: [], files: [] };
  for (const { type, media_type, name, key } of attachments) {
    const data = await readFile(key);
    if (data === undefined) throw new RpcError("lost", `The browser has lost ${name}. Attach it again.`);
    if (type === "image") parts.images.push({ type, media_type, data });
    else parts.files.push({ type, media_type, data, name });
  }
  return parts;
}

/** The server knows an image only by its place. */
export function withImageNames(message, attachments) {
  const images = attachments.filter(({ type }) => type === "image");
  return message.replace(/images\[(\d+)\](\.\w+)?/, (place, index) => images[index]?.name ?? place);
}

function mediaType({ name, size, type }, start) {
  if (!size) throw new Error(`${name} is empty.`);
  const known = Object.keys(SIGNATURES).find((each) => SIGNATURES[each].test(start));
  if (known) return known;
  if (type === "application/pdf" && start.includes("%PDF-")) return type;
  const isBinary = start.includes("\0") && !UTF_16.test(start);
  if (isBinary || type.startsWith("image/") || type === "application/pdf")
    throw new Error(`${name} is not of a kind that a model can read. ${TAKEN}`);
  return "text/plain";
}

function checkRoom({ type, name, size }, others) {
  const total = (list) => list.reduce((sum, each) => sum + each.size, size);
  const alike = others.filter((each) => each.type === type);
  const check = (bytes, limit, what) => {
    if (bytes > limit)
      throw new Error(`${name} has ${megabytes(size, Math.ceil)}, and ${what} ${megabytes(limit, Math.floor)}.`);
  };
  if (type === "image") check(size, LIMITS.image, "an image may have at most");
  if (type === "image") check(total(alike), LIMITS.images, "a prompt's images together may have at most");
  check(total(others), LIMITS.all, "a prompt's attachments together may have at most");
  if (alike.length >= LIMITS.count) throw new Error(`${name} is too many: a prompt takes ${LIMITS.count} ${type}s.`);
}

const megabytes = (bytes, round) => `${round(bytes / 100_000) / 10} MB`;

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}
