// Which series share a chart, and how each is drawn.

const DASHES = [null, "6 4", "2 3", "10 3 2 3"];
const POINTS = 1000; // of a line, at most; the server makes buckets of more
const LAST_CHARTS = /_per_s$|^examples$|^seconds per step$/;
const NOISELESS = /^lr$|(^|\/)(examples|share)$/;
// Where labels compete for room, the earlier kind wins, and then the later mark.
const MARK_ORDER = [
  "change",
  "rollback",
  "rewind",
  "trouble",
  "restart",
  "best",
  "skip",
  "command",
];

/** `loss`, `val/loss` and `task/a/loss` belong together. */
const chartOf = (name) => (name.startsWith("time/") ? "seconds per step" : name.split("/").pop());

const spacing = ({ steps }) => (steps.at(-1) - steps[0]) / Math.max(steps.length - 1, 1);

/**
 * A moving average that looks back about `memory` steps, corrected for its start. It is taken over
 * the line between the points, so it lags by as much however often the run logged.
 */
function smoothed({ steps, values }, memory) {
  let [sum, total] = [0, 0];
  return values.map((value, i) => {
    if (!i) return value;
    const gap = (steps[i] - steps[i - 1]) / memory;
    const kept = Math.exp(-gap);
    const mean = (1 - kept) / gap; // of the weight between the two points
    sum = sum * kept + values[i - 1] * (mean - kept) + value * (1 - mean);
    total = total * kept + 1 - kept;
    return sum / total;
  });
}

function marksOf({ marks, reach, status: { best } }) {
  const crown = best ? [{ step: best.step, kind: "best", text: `best ${number(best.score)}` }] : [];
  return [...marks, ...crown]
    .filter((mark) => !mark.undone && mark.step <= reach && MARK_ORDER.includes(mark.kind))
    .reverse()
    .sort((a, b) => MARK_ORDER.indexOf(a.kind) - MARK_ORDER.indexOf(b.kind));
}

class Curves {
  #charts = new Map();
  #hidden = new Set(); // labels of lines
  #fetched = []; // per run: its series, and what they were fetched for
  #runs = [];
  #chosen = 0;
  #zoom = null;
  #queue = Promise.resolve();

  constructor() {
    $("#smoothing").oninput = $("#logarithmic").oninput = () => this.#draw();
    $("#unzoom").onclick = () => this.#setZoom(null);
  }

  update(runs, chosen) {
    [this.#runs, this.#chosen] = [runs, chosen];
    this.#zoom = this.#within(this.#zoom); // a rewind may have taken its steps away
    // One at a time, so that a slow answer cannot replace a newer one.
    const work = () => this.#fetch().then(() => this.#draw());
    return (this.#queue = this.#queue.then(work, work));
  }

  async #fetch() {
    const { first, last } = this.#zoom ?? this.#everything;
    // The same buckets for all, or a short run would look noisier than a long one.
    const bucket = 2 ** Math.max(Math.ceil(Math.log2((last - first) / POINTS)), 0);
    const range = { ...this.#zoom, bucket: this.#runs.length > 1 ? bucket : 1 };
    for (const [index, run] of this.#runs.entries()) {
      const key = JSON.stringify([run.version, range]);
      if (this.#fetched[index]?.key === key) continue;
      this.#fetched[index] = { key, series: await source.curves(index, range) };
    }
  }

  get #everything() {
    return { first: 0, last: Math.max(1, ...this.#runs.map((run) => run.reach)) };
  }

  /** The part of `range` that the runs have reached, or null if that is none or all of their steps. */
  #within(range) {
    const end = this.#everything.last;
    if (!range || range.first >= end) return null;
    const first = Math.max(Math.floor(range.first), 0);
    const last = clamp(Math.ceil(range.last), first + 1, end);
    return last - first < end ? { first, last } : null;
  }

  #setZoom(range) {
    this.#zoom = this.#within(range);
    this.#draw(); // at once, with the points at hand
    this.update(this.#runs, this.#chosen).catch(showConnection);
  }

  /** Chart title -> lines. One run has a colour per metric; several have a colour per run. */
  #lines() {
    const several = this.#runs.length > 1;
    const weight = $("#smoothing").valueAsNumber;
    const groups = new Map();
    this.#fetched.forEach(({ series }, run) => {
      const densest = Math.max(...series.map((one) => one.steps.length));
      for (const one of series) {
        const title = chartOf(one.name);
        if (!groups.has(title)) groups.set(title, []);
        groups.get(title).push({
          ...one,
          run,
          loose: one.reported && series.some((other) => other.name === one.name && !other.reported),
          noisy: one.steps.length > Math.max(DOTS, densest / 2) && !NOISELESS.test(one.name),
        });
      }
    });
    for (const [title, lines] of groups) {
      // The training value first, so that it has the same colour in every chart.
      const names = [...new Set(lines.map((line) => line.name))].sort(
        (a, b) => (b === title) - (a === title),
      );
      lines.sort((a, b) => a.run - b.run || names.indexOf(a.name) - names.indexOf(b.name));
      for (const line of lines) {
        const { name, status } = this.#runs[line.run];
        const place = names.indexOf(line.name);
        const parts = [
          several && name,
          (!several || names.length > 1) && line.name,
          line.loose && "report",
        ];
        line.label = parts.filter(Boolean).join(" · ");
        line.look = colour(several ? line.run : place);
        line.dashes = several ? DASHES[place % DASHES.length] : null;
        // One metric is smoothed alike in all runs, or the lag would favour one of them.
        const peers = lines.filter((peer) => peer.name === line.name && !peer.loose);
        const memory = (Math.max(...peers.map(spacing)) * weight) / (1 - weight);
        const noisy = !line.loose && peers.some((peer) => peer.noisy);
        line.smooth = noisy && memory ? smoothed(line, memory) : null;
        line.best = status.best?.metric === line.name && !line.reported ? status.best : null;
      }
    }
    return groups;
  }

  #draw() {
    const groups = this.#lines();
    const rank = (title) => (title === "loss" ? 0 : LAST_CHARTS.test(title) ? 2 : 1);
    this.#arrange([...groups.keys()].sort((a, b) => rank(a) - rank(b)));
    $("#no-curves").hidden = groups.size > 0;
    $("#unzoom").disabled = !this.#zoom;
    const view = {
      range: this.#zoom ?? this.#everything,
      marks: marksOf(this.#runs[this.#chosen]),
      logarithmic: $("#logarithmic").checked,
    };
    for (const [title, chart] of this.#charts) {
      const lines = groups.get(title);
      const keys = lines.length > 1 || lines[0].label !== title ? lines : [];
      show(
        chart.legend,
        keys.map((line) => [line.label, line.look, line.dashes]),
        () => keys.map((line) => this.#toggle(title, line)),
      );
      chart.element.classList.toggle("wide", lines.length > 2 * this.#runs.length);
      const shown = lines.filter((line) => !this.#hidden.has(`${title}\n${line.label}`));
      chart.draw({ ...view, lines: shown, labelled: chart.element.parentNode.id === "overview" });
    }
  }

  /** The first chart is the large one. */
  #arrange(titles) {
    if (JSON.stringify(titles) === JSON.stringify([...this.#charts.keys()])) return;
    for (const chart of this.#charts.values()) chart.element.remove();
    const chartFor = (title) =>
      this.#charts.get(title) ?? new Chart(title, (range) => this.#setZoom(range));
    this.#charts = new Map(titles.map((title) => [title, chartFor(title)]));
    [...this.#charts.values()].forEach(({ element }, index) => {
      element.classList.toggle("card", index > 0);
      if (index) $("#charts").append(element);
      else $("#overview").prepend(element);
    });
  }

  #toggle(title, { label, look, dashes, loose }) {
    const key = `${title}\n${label}`;
    const onclick = ({ currentTarget }) => {
      if (!this.#hidden.delete(key)) this.#hidden.add(key);
      currentTarget.ariaPressed = !this.#hidden.has(key);
      this.#draw();
    };
    const stroke = loose
      ? svg("circle", { class: "hollow", cx: 8, cy: 4, r: 3 })
      : svg("polyline", { points: "0,4 16,4", "stroke-dasharray": dashes });
    const swatch = svg("svg", { class: `line ${look}`, viewBox: "0 0 16 8" }, stroke);
    return html(
      "button",
      { "aria-pressed": String(!this.#hidden.has(key)), onclick },
      swatch,
      label,
    );
  }
}
