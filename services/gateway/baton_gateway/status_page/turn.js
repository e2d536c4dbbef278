// One question and its reply, on the page and as plain data.

// The tags that open a call in DeepSeek's formats and in Hermes' or Granite's.
const CALL_MARKUP = /<[^<>\s]*(function_calls|tool.calls?)[^<>\s]*>/;

class Turn {
  #question;
  #reasoning = element("div", { className: "reasoning" });
  #thoughts = element("details", { open: true, hidden: true }, element("summary", {}, "Reasoning"));
  #content = element("div", { className: "content" });
  #callList = element("div");
  #calls = [];
  #noteList = element("div");
  #notes = [];
  ending = null; // a finish reason, "stopped" or "failed"; null while the reply streams

  constructor(question) {
    this.#question = question;
    this.#thoughts.append(this.#reasoning);
    const parts = [this.#thoughts, this.#content, this.#callList, this.#noteList];
    this.nodes = [
      element("div", { className: "turn user" }, question),
      element("div", { className: "turn assistant" }, ...parts),
    ];
  }

  static fromJSON({ question, reply, notes, ending }) {
    const turn = new Turn(question);
    turn.add({ ...reply, tool_calls: reply.tool_calls.map((call, index) => ({ index, ...call })) });
    for (const [text, kind] of notes) turn.addNote(text, kind);
    turn.ending = ending;
    return turn;
  }

  toJSON() {
    return { question: this.#question, reply: this.#reply, notes: this.#notes, ending: this.ending };
  }

  add({ reasoning_content: reasoning, content, tool_calls: calls }) {
    if (reasoning) {
      this.#thoughts.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (content) this.#content.append(content);
    for (const { index, id, function: { name, arguments: text } } of calls ?? []) {
      if (id) {
        const node = element("span");
        this.#calls[index] = { id, name, node };
        this.#callList.append(element("div", { className: "call" }, element("b", {}, name), node));
      }
      this.#calls[index].node.append(text);
    }
  }

  addNote(text, kind = "") {
    this.#notes.push([text, kind]);
    this.#noteList.append(note(text, kind));
  }

  get hasCallMarkup() {
    return CALL_MARKUP.test(this.#content.textContent);
  }

  /** What later requests repeat of it. They leave out a turn that failed or got no answer. */
  get messages() {
    const reply = this.#reply;
    if (this.ending !== "tool_calls") reply.tool_calls = []; // their arguments may be cut short
    if (this.ending === "failed" || !(reply.content || reply.tool_calls.length)) return [];
    return [{ role: "user", content: this.#question }, reply];
  }

  get #reply() {
    const call = ({ id, name, node }) => ({
      id,
      type: "function",
      function: { name, arguments: node.textContent },
    });
    return {
      role: "assistant",
      content: this.#content.textContent,
      reasoning_content: this.#reasoning.textContent,
      tool_calls: this.#calls.map(call),
    };
  }
}
