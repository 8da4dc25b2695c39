// The pictures that wait to be sent: attached, pasted or dropped.

import { button, byId, element, withAttributes } from "./dom.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const LARGE_BYTES = 1 << 20; // each message sends them all again, and the tab has room for a few MB
const LONGEST_SIDE = 2048;
const [chat, attach, chooser, tray, notice] = ["chat", "attach", "chooser", "tray", "notice"].map(byId);

let waiting = [];

export const waitingPictures = () => waiting;

export function setPictures(urls) {
  waiting = urls;
  tray.replaceChildren(
    ...urls.map((url, index) => {
      const remove = button("×", () => setPictures(urls.filter((_, other) => other !== index)));
      return element("li", thumbnail(url), withAttributes(remove, { "aria-label": "Remove picture" }));
    }),
  );
}

export const thumbnail = (url) => withAttributes(element("img"), { src: url, alt: "Your picture" });

async function add(files) {
  notice.textContent = attach.hidden ? "This model takes no pictures." : "";
  for (const file of attach.hidden ? [] : files) {
    try {
      const url = await asDataUrl(file);
      setPictures([...waiting, url]);
    } catch {
      notice.textContent = `${file.name} is not a picture that this browser can read.`;
    }
  }
}

async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= LARGE_BYTES && SENT_AS_THEY_ARE.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(element("canvas"), { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

attach.addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  add([...chooser.files]);
  chooser.value = "";
});

chat.addEventListener("paste", ({ clipboardData }) => {
  // An office program copies a picture of the text along with the text.
  if (clipboardData.files.length && !clipboardData.getData("text")) add([...clipboardData.files]);
});

// Anywhere on the page, or a near miss would make the browser leave it for the file.
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") add([...event.dataTransfer.files]);
  });
}
