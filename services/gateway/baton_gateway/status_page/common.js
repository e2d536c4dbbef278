// What every part of the page uses. The scripts are joined into one module, in order.

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

/** Children that are strings become text, so nothing from a model or a worker is ever markup. */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const note = (text, kind = "") => element("p", { className: `note ${kind}` }, text);

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** A format for numbers, which shows a dash where there was nothing to measure. */
const measured = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const digits = (options) => new Intl.NumberFormat("en", options).format;
const asCount = measured(digits({ notation: "compact", maximumSignificantDigits: 3 }));
const asRatio = measured((value) => value.toFixed(2));
const asPercent = measured(digits({ style: "percent" }));
const asDuration = measured((s) => (s < 1 ? `${asCount(1000 * s)}\u00a0ms` : `${asCount(s)}\u00a0s`));

function asBytes(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${asCount(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A proxy may serve the page under a prefix, with or without its last slash.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");

/** Deployments under other prefixes share this origin's storage. */
const storageKey = (name) => `baton-${name} ${ROOT}`;

const API_KEY = storageKey("key");
const NO_ANSWER = "The gateway does not answer.";

/** Browsers word a network's failure each in their own way, and none of them helps. */
const rephrase = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

async function ask(path, { headers, ...options } = {}) {
  const key = sessionStorage.getItem(API_KEY);
  const authorization = key ? { authorization: `Bearer ${key}` } : {};
  const request = { ...options, headers: { ...headers, ...authorization } };
  const response = await fetch(ROOT + path, request).catch(rephrase(NO_ANSWER));
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const fromProxy = `${NO_ANSWER} A proxy before it gave HTTP ${response.status}.`;
  throw new Refusal(response.status, body.error?.message ?? fromProxy);
}
