// A conversation through /v1/chat/completions. The tab keeps it across reloads.

const CHAT_KEY = storageKey("chat-v1");

let turns = [];
let interrupt = new AbortController();

/** The JSON of each server-sent event. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(rephrase("The connection to the gateway broke."));
  let rest = "";
  for (let piece; !(piece = await read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function chosenTools() {
  try {
    return byId("with-tools").checked ? JSON.parse(byId("tools").value) : [];
  } catch (error) {
    throw new Error(`The tools are not JSON: ${error.message}`);
  }
}

function summary({ completion_tokens: output, prompt_tokens: prompt, prompt_tokens_details: details }) {
  return `${output} tokens, after a prompt of ${prompt} with ${details.cached_tokens} cached`;
}

/** Change the conversation, and keep its end in view unless the reader has scrolled away. */
function following(change) {
  const log = byId("turns");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) scrollToLastTurn();
}

function scrollToLastTurn() {
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

async function stream(messages, turn) {
  const body = {
    model: byId("model").textContent,
    messages,
    tools: chosenTools(),
    enable_thinking: byId("thinking").checked,
    stream: true,
    stream_options: { include_usage: true },
  };
  const response = await ask("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
    signal: interrupt.signal,
  });
  for await (const { error, choices, usage } of eventsOf(response)) {
    if (error) throw new Error(error.message);
    following(() => {
      for (const choice of choices) {
        turn.add(choice.delta);
        turn.ending ??= choice.finish_reason ?? null;
      }
      if (usage) turn.addNote(summary(usage));
    });
  }
  if (!turn.ending) throw new Error("The connection to the gateway closed before the reply ended.");
}

function interrupted(turn, ending, text) {
  turn.ending = ending;
  turn.addNote(text, ending === "failed" ? "error" : "warning");
}

async function send(text) {
  const messages = [...turns.flatMap((turn) => turn.messages), { role: "user", content: text }];
  const withTools = byId("with-tools").checked;
  const turn = new Turn(text);
  turns.push(turn);
  byId("turns").append(...turn.nodes);
  scrollToLastTurn();
  try {
    await stream(messages, turn);
  } catch (error) {
    following(() => {
      if (error.name === "AbortError") interrupted(turn, "stopped", "Stopped.");
      else interrupted(turn, "failed", error.message);
    });
  }
  following(() => {
    if (turn.ending === "length") turn.addNote("Cut short: the context is full.", "warning");
    if (turn.hasCallMarkup && !withTools) {
      turn.addNote("This looks like a tool call. Turn Tools on to have it parsed.", "warning");
    }
  });
  if (turns.includes(turn) && !turn.messages.length) byId("message").value ||= text; // to try again
}

/** Stop has a place of its own, or the second click of a double click on Send would land on it. */
function setBusy(busy) {
  byId("send").disabled = busy;
  byId("stop").disabled = !busy;
}

function saveChat() {
  const chat = {
    turns,
    thinking: byId("thinking").checked,
    withTools: byId("with-tools").checked,
    tools: byId("tools").value,
  };
  sessionStorage.setItem(CHAT_KEY, JSON.stringify(chat));
}

function restoreChat() {
  const chat = JSON.parse(sessionStorage.getItem(CHAT_KEY));
  if (!chat) return;
  turns = chat.turns.map(Turn.fromJSON);
  for (const turn of turns) {
    if (!turn.ending) interrupted(turn, "stopped", "Stopped.");
    byId("turns").append(...turn.nodes);
  }
  byId("thinking").checked = chat.thinking;
  byId("with-tools").checked = chat.withTools;
  byId("tools").value = chat.tools;
  byId("tools").hidden = !chat.withTools;
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  const text = byId("message").value;
  if (byId("send").disabled || !text.trim()) return;
  byId("message").value = "";
  interrupt = new AbortController();
  setBusy(true);
  await send(text);
  setBusy(false);
  saveChat();
};

byId("message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
};

byId("with-tools").onchange = (event) => (byId("tools").hidden = !event.target.checked);
byId("stop").onclick = () => interrupt.abort();
byId("clear").onclick = () => {
  interrupt.abort();
  turns = [];
  byId("turns").replaceChildren();
  saveChat();
};

// The browser would drop the reply's connection, which looks like the gateway's fault.
addEventListener("beforeunload", () => interrupt.abort());
addEventListener("pagehide", saveChat);
restoreChat();
