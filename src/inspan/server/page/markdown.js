// A reply that is drawn as it grows. The server parses the Markdown, and sends plain trees.

import { post } from "./api.js";
import { copyButton, element, withAttributes } from "./dom.js";

const PAUSE_MS = 60;
const OPEN_BLOCKS = 2; // the last block may yet turn out to go on from the one before it

export class Markdown {
  node = withAttributes(element("div.answer"), { dir: "auto" });
  #text = "";
  #settledLines = 0; // these cannot change any more, so they are not sent again
  #open = []; // the blocks after them, as { key, node }
  #drawing = null;

  /** Resolves once the latest text is drawn. */
  write(text) {
    this.#text = text;
    return (this.#drawing ??= this.#catchUp().finally(() => (this.#drawing = null)));
  }

  async #catchUp() {
    for (let drawn = ""; drawn !== this.#text; ) {
      const began = performance.now();
      drawn = this.#text;
      const text = drawn.split(/\r\n?|\n/).slice(this.#settledLines).join("\n");
      const plain = { tag: "p", children: [text], attributes: { class: "plain" } };
      const blocks = await post("page/markdown", { text }).catch(() => [{ line: 0, element: plain }]);
      this.#draw(blocks);
      // A long block is slow to parse, and the server has better things to do.
      const pause = Math.min(1000, Math.max(PAUSE_MS, 3 * (performance.now() - began)));
      if (this.node.closest("[aria-busy=true]")) await new Promise((go) => setTimeout(go, pause));
    }
  }

  /** Leaves alone what has not changed, which keeps the reader's selection. */
  #draw(blocks) {
    const drawn = blocks.map((block, index) => {
      const [key, old] = [JSON.stringify(block.element), this.#open[index]];
      if (old?.key === key) return old;
      const node = build(block.element);
      if (old) old.node.replaceWith(node);
      else this.node.append(node);
      return { key, node };
    });
    for (const { node } of this.#open.slice(blocks.length)) node.remove();
    const settled = Math.max(0, blocks.length - OPEN_BLOCKS);
    if (settled) this.#settledLines += blocks[settled].line;
    this.#open = drawn.slice(settled);
  }
}

function build(tree) {
  if (typeof tree === "string") return tree;
  const { tag, children = [], attributes = {} } = tree;
  if (tag === "pre") {
    const bar = element("figcaption", element("span", attributes.title), copyButton("code", () => children[0]));
    return element("figure.code", bar, withAttributes(element("pre", children), { dir: "ltr" }));
  }
  const node = withAttributes(element(tag, children.map(build)), attributes);
  if (tag === "a") withAttributes(node, { target: "_blank", rel: "noreferrer" });
  return tag === "table" ? element("div.scrolls", node) : node;
}
