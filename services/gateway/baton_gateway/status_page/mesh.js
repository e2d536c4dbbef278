// The workers, and the tokens and pages that flow between them.

function facts(rows) {
  const cells = ([name, value]) => [element("dt", {}, name), element("dd", {}, value)];
  return element("dl", {}, ...Object.entries(rows).flatMap(cells));
}

function tierSummary(worker, tier) {
  const size = `${asBytes(worker.tier_used_bytes[tier])} of ${asBytes(worker.tier_capacity_bytes[tier])}`;
  return `${size}; ${asCount(worker.tier_hit_tokens[tier])} tokens hit`;
}

/** A peer may stay under `refused_peers` long after it has left, so `present` has the live ids. */
function workerCard(worker, present) {
  const layout = [
    `${worker.ranks} × ${worker.device} ${worker.dtype}`,
    worker.cp_size > 1 && `CP ${worker.cp_size}`,
    worker.dp_size > 1 && `DP ${worker.dp_size}`,
    worker.speculation,
  ];
  const used = worker.pages_in_use / worker.pages_total || 0;
  const rows = { Requests: `${worker.running} running, ${worker.waiting} waiting` };
  if (worker.role === "prefill") rows.Sent = asBytes(worker.kv_bytes_sent);
  else rows.Received = asBytes(worker.kv_bytes_received);
  if (worker.verify_steps) rows.Acceptance = asRatio(1 + worker.accepted_tokens / worker.verify_steps);
  rows.Cache = `${asPercent(used)} of ${asCount(worker.pages_total * worker.page_size)} tokens`;
  for (const [tier, title] of Object.entries({ host: "Host tier", disk: "Disk tier" })) {
    if (tier in worker.tier_capacity_bytes) rows[title] = tierSummary(worker, tier);
  }
  const refused = Object.entries(worker.refused_peers).filter(([peer]) => present.has(peer));
  const refusal = ([peer, cause]) => note(`Takes no pages from ${peer}: ${cause}`, "error");
  return element(
    "article",
    { id: `worker-${worker.id}`, className: worker.draining ? "card draining" : "card" },
    element("h4", {}, worker.id),
    note(layout.filter(Boolean).join(" · ")),
    facts(rows),
    element("meter", { value: used, low: 0.8, high: 0.95, optimum: 0, ariaLabel: "Cache in use" }),
    worker.draining ? note("Draining", "warning") : "",
    ...refused.map(refusal),
  );
}

function gatewayCard(readings) {
  const rows = {
    ...(readings.gateways > 1 && { Gateways: asCount(readings.gateways) }),
    "In flight": asCount(readings.level("baton_requests_in_flight")),
    Failovers: asCount(readings.level("baton_failovers_total")),
  };
  return element("article", { className: "card" }, facts(rows));
}

/** A curve from the left edge of one card to the right edge of another. */
function flow(from, to, kind) {
  const [frame, start, end] = [byId("mesh"), from, to].map((node) => node.getBoundingClientRect());
  const [x0, x1] = [start.left - frame.x, end.right - frame.x];
  const [y0, y1] = [start, end].map((box) => box.y + box.height / 2 - frame.y);
  const middle = (x0 + x1) / 2;
  return shape("path", { class: kind, d: `M${x0},${y0}C${middle},${y0} ${middle},${y1} ${x1},${y1}` });
}

function* flowsOf(decode, before, gateway) {
  const card = byId(`worker-${decode.id}`);
  yield flow(card, gateway, decode.running ? "tokens active" : "tokens");
  for (const peer of Object.keys({ ...decode.kv_sources, ...decode.refused_peers })) {
    const source = byId(`worker-${peer}`);
    const grew = decode.kv_sources[peer] > (before.kv_sources[peer] ?? 0);
    const kind = peer in decode.refused_peers ? "refused" : grew ? "pages active" : "pages";
    if (source) yield flow(source, card, kind);
  }
}

function fillColumn(id, cards, otherwise) {
  const column = byId(id);
  column.replaceChildren(column.firstElementChild, ...(cards.length ? cards : [otherwise]));
}

/** A gateway lists each role that it has seen, and a decode worker each of its sources. */
function noPrefillNote(decode, readings) {
  const wasUp =
    readings.includes('baton_workers{role="prefill"}') ||
    decode.some((worker) => Object.keys(worker.kv_sources).length);
  return wasUp
    ? note("Every prefill worker is down, so decode workers compute prompts.", "error")
    : note("None has joined, so decode workers compute prompts.");
}

let previousWorkers = [];

function showMesh(workers, readings) {
  const { prefill = [], decode = [] } = Object.groupBy(workers, (worker) => worker.role);
  const gateway = gatewayCard(readings);
  const present = new Set(workers.map((worker) => worker.id));
  const card = (worker) => workerCard(worker, present);
  fillColumn("gateway", [gateway]);
  fillColumn("decode", decode.map(card), note("None is up.", "error"));
  fillColumn("prefill", prefill.map(card), noPrefillNote(decode, readings));
  const before = (worker) => previousWorkers.find(({ id }) => id === worker.id) ?? worker;
  const flows = decode.flatMap((worker) => [...flowsOf(worker, before(worker), gateway)]);
  byId("flows").replaceChildren(...flows);
  previousWorkers = workers;
}
