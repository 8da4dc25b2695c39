// One question and its reply, as they are shown.

import { button, copyButton, count, duration, element, number, withAttributes } from "./dom.js";
import { Markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

export class Turn {
  #markdown = new Markdown();
  #thoughts = document.createTextNode("");
  #reasoning = element("details", element("summary", "Reasoning"), element("p.plain", this.#thoughts));
  #note = element("p.note");
  #footer = element("footer");
  #reply = element("div.reply", this.#note, this.#reasoning, this.#markdown.node, this.#footer);
  #redo;
  #frame = null;

  /** `facts` are what is kept: question, pictures, answer, reasoning, dropped, ending and problem. */
  constructor(facts, { retry, edit }) {
    this.facts = { answer: "", reasoning: "", dropped: 0, ending: "Interrupted", ...facts };
    const { question, pictures } = this.facts;
    const asked = element("div.question.plain", pictures.map(thumbnail), question);
    this.#redo = element("span.redo", button("Retry", retry), button("Edit", edit));
    this.node = element("div.turn", withAttributes(asked, { dir: "auto" }), this.#reply);
    this.#reply.setAttribute("aria-busy", !("ending" in facts));
    this.#draw();
  }

  /** Reads the stream of events to its end, or to its error. */
  async receive(events) {
    const asked = performance.now();
    let [began, tokens, isCut] = [null, 0, false];
    for await (const { choices: [choice], usage } of events) {
      const [reasoning, text] = [choice?.delta?.reasoning, choice?.delta?.content ?? choice?.text];
      if (reasoning || text) began ??= performance.now();
      tokens = usage?.completion_tokens ?? tokens;
      isCut ||= choice?.finish_reason === "length";
      this.facts.reasoning += reasoning ?? "";
      this.facts.answer += text ?? "";
      this.#drawSoon();
    }
    this.facts.ending = [
      count(tokens, "token") + (isCut ? ", cut at the limit" : ""),
      began && tokens > 1 && `${number((tokens - 1) / ((performance.now() - began) / 1000))} tokens/s`,
      began && `first in ${duration((began - asked) / 1000).join(" ")}`,
    ]
      .filter(Boolean)
      .join(" · ");
  }

  fail(error) {
    if (error.name === "AbortError") this.facts.ending = "Stopped";
    else Object.assign(this.facts, { ending: "", problem: error.message });
  }

  async end() {
    const { answer, ending, problem } = this.facts;
    await this.#draw();
    this.#reply.setAttribute("aria-busy", false);
    const parts = [
      problem && withAttributes(element("p.problem", problem), { role: "alert" }),
      element("span.ending", ending),
      !answer && element("span.unanswered", "Left out of the conversation"),
      element("span.actions", answer && copyButton("reply", () => answer.trim()), this.#redo),
    ];
    this.#footer.append(...parts.filter(Boolean));
  }

  /** Tokens can come far faster than a page can be laid out. */
  #drawSoon() {
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    const { answer, reasoning, dropped } = this.facts;
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.#note.hidden = !dropped || (!answer && !reasoning);
    this.#note.textContent = `The context is full, so the model did not see the first ${count(dropped, "turn")}.`;
    this.#reasoning.hidden = !reasoning.trim();
    this.#thoughts.appendData(reasoning.trimStart().slice(this.#thoughts.length));
    return this.#markdown.write(answer);
  }
}
