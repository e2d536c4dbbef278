// The row of figures: what the counters of /metrics gained lately.

const RATE_SECONDS = 5;
const WINDOW_SECONDS = 60;
const GONE_SECONDS = 10; // a gateway that has not been read for so long no longer counts

/** Prometheus' text as a map from each series, labels included, to its value. */
function parseMetrics(text) {
  const samples = text.matchAll(/^(\w+(?:\{.*\})?) (\S+)$/gm);
  return new Map(Array.from(samples, ([, series, value]) => [series, Number(value)]));
}

const named = (metrics, name) => [...metrics].filter(([series]) => series.split("{")[0] === name);
const total = (metrics, name) => sum(named(metrics, name).map(([, value]) => value));

/** Recent readings. A load balancer may pass each to another gateway, with counters of its own. */
class Readings {
  #all = [];
  trends = {}; // each figure's recent values

  add(metrics) {
    const time = performance.now() / 1000;
    this.#all = this.#all.filter((reading) => reading.time > time - WINDOW_SECONDS);
    // Two gateways may start in one tick of the kernel's clock; counters are stamped more finely.
    const births = ["process_start_time_seconds", "baton_output_tokens_created"];
    this.#all.push({ time, metrics, gateway: births.map((name) => metrics.get(name)).join() });
  }

  /** For each gateway that was read within `fresh` seconds, two readings `seconds` apart. */
  #spans(seconds, fresh = GONE_SECONDS) {
    const span = (own) => {
      const last = own.at(-1);
      return [own.findLast(({ time }) => time <= last.time - seconds) ?? own[0], last];
    };
    const gateways = Map.groupBy(this.#all, (reading) => reading.gateway).values();
    return Array.from(gateways, span).filter(([, last]) => last.time > this.#all.at(-1).time - fresh);
  }

  get gateways() {
    return this.#spans(0).length;
  }

  includes(series) {
    return this.#spans(0).some(([, last]) => last.metrics.has(series));
  }

  /** What each series gained in the window. */
  gains() {
    const gains = new Map();
    for (const [first, last] of this.#spans(WINDOW_SECONDS, WINDOW_SECONDS)) {
      for (const [series, value] of last.metrics) {
        gains.set(series, (gains.get(series) ?? 0) + value - (first.metrics.get(series) ?? 0));
      }
    }
    return gains;
  }

  rate(name) {
    const slope = ([first, last]) =>
      (total(last.metrics, name) - total(first.metrics, name)) / (last.time - first.time) || 0;
    return sum(this.#spans(RATE_SECONDS).map(slope));
  }

  level(name) {
    return sum(this.#spans(0).map(([, last]) => total(last.metrics, name)));
  }
}

/** As Prometheus estimates it, with the values of a bucket spread evenly. */
function quantile(gains, histogram, share) {
  const wanted = share * total(gains, `${histogram}_count`);
  let [floor, below] = [0, 0];
  for (const [series, count] of named(gains, `${histogram}_bucket`)) {
    const ceiling = parseFloat(series.match(/le="([^"]+)"/)[1]) || floor; // +Inf stays at its floor
    if (count >= wanted) return floor + ((ceiling - floor) * (wanted - below)) / (count - below);
    [floor, below] = [ceiling, count];
  }
  return NaN;
}

function figuresOf(readings) {
  const gains = readings.gains();
  const ratio = (part, whole) => total(gains, `baton_${part}`) / total(gains, `baton_${whole}`);
  const rate = (name) => [readings.rate(name), asCount, "tokens per second"];
  const latency = (name) => [
    quantile(gains, name, 0.5),
    asDuration,
    `median; p95 ${asDuration(quantile(gains, name, 0.95))}`,
  ];
  const accepted = ratio("worker_accepted_tokens_total", "worker_verify_steps_total");
  return {
    Output: rate("baton_output_tokens_total"),
    Prompts: rate("baton_prompt_tokens_total"),
    "First token": latency("baton_time_to_first_token_seconds"),
    "Between tokens": latency("baton_inter_token_latency_seconds"),
    "Cache hits": [ratio("cached_tokens_total", "prompt_tokens_total"), asPercent, "of prompt tokens"],
    Acceptance: [1 + accepted, asRatio, "tokens per step"],
  };
}

function sparkline(values) {
  const top = Math.max(...values.filter(Number.isFinite)) || 1;
  const steps = values.map((value, x) => {
    const verb = Number.isFinite(values[x - 1]) ? "L" : "M";
    return Number.isFinite(value) ? `${verb}${x - values.length},${1 - value / top}` : "";
  });
  const frame = { viewBox: `-${WINDOW_SECONDS} 0 ${WINDOW_SECONDS} 1`, preserveAspectRatio: "none" };
  return shape("svg", { ...frame, "aria-hidden": true }, shape("path", { d: steps.join("") }));
}

function showFigures(readings) {
  const { trends } = readings;
  const tiles = Object.entries(figuresOf(readings)).map(([title, [value, format, unit]]) => {
    trends[title] = [...(trends[title] ?? []), value].slice(-WINDOW_SECONDS);
    return element(
      "div",
      { className: "panel" },
      element("h3", {}, title),
      element("strong", {}, format(value)),
      note(unit),
      sparkline(trends[title]),
    );
  });
  byId("figures").replaceChildren(...tiles);
}
