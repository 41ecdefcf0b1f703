// Ids that the page chooses, so that what it sends twice happens once.

export function newId(prefix) {
  const random = [...crypto.getRandomValues(new Uint8Array(7))].map((byte) => byte.toString(16).padStart(2, "0"));
  return `${prefix}_${Date.now().toString(36)}${random.join("")}`;
}
