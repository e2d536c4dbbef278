// Reads the gateway every second, and asks for a key if it wants one.

const POLL_MILLISECONDS = 1000;
const JITTER_MILLISECONDS = 100;
const TIMEOUT_MILLISECONDS = 5000;

const main = document.querySelector("main");
let readings = new Readings();
let checkpoints = [];

function setState(text, serving = false) {
  byId("state").textContent = text;
  byId("state").classList.toggle("serving", serving);
}

/** In a fixed order, a round-robin balancer could pass each path to the same gateway every time. */
async function read(path) {
  await new Promise((resolve) => setTimeout(resolve, Math.random() * JITTER_MILLISECONDS));
  const response = await ask(path, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  return response.text().catch(rephrase(NO_ANSWER));
}

/** Why /health says that a request would not be served, if it does. */
async function problem() {
  try {
    await read("health");
    return null;
  } catch (error) {
    return error.message;
  }
}

/** Figures of another model, by its name or its weights, say nothing of this one. */
function followModel(name, workers) {
  const current = workers.map((worker) => worker.checkpoint);
  const sameWeights = current.some((checkpoint) => checkpoints.includes(checkpoint));
  const newWeights = current.length && checkpoints.length && !sameWeights;
  if (newWeights || name !== byId("model").textContent) readings = new Readings();
  if (current.length) checkpoints = current;
  byId("model").textContent = name;
}

async function refresh() {
  const [models, workers, metrics, cause] = await Promise.all([
    read("v1/models").then(JSON.parse),
    read("workers").then(JSON.parse),
    read("metrics").then(parseMetrics),
    problem(),
  ]);
  followModel(models.data[0].id, workers);
  if (main.hidden) {
    main.hidden = false;
    scrollToLastTurn();
  }
  main.classList.remove("stale");
  readings.add(metrics);
  showFigures(readings);
  showMesh(workers, readings);
  setState(cause ?? "Serving", !cause);
}

function askForKey() {
  if (sessionStorage.getItem(API_KEY)) {
    byId("key-note").replaceChildren(element("span", { className: "error" }, "That key was refused."));
  }
  sessionStorage.removeItem(API_KEY);
  setState("");
  main.hidden = true;
  byId("sign-in").hidden = false;
  byId("key").focus();
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.status === 401) return askForKey();
    main.classList.add("stale");
    setState(error instanceof Refusal ? error.message : NO_ANSWER);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(API_KEY, byId("key").value.trim());
  byId("key").value = "";
  byId("sign-in").hidden = true;
  poll();
};

poll();
