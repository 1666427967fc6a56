// One chart: axes, lines, marks, the values under the pointer, and zooming.

const MARGIN = { left: 52, right: 14, bottom: 24 };
const LABEL = { rows: 3, height: 17, letter: 6.4, widest: 200 };
const NARROWEST = 160;
const DOTS = 40; // a line of no more points than this shows each one

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `600 12px ${getComputedStyle(document.body).fontFamily}`;

/** With its margins. All digits are drawn as wide as a zero. */
const labelWidth = (text) => ruler.measureText(text.replace(/\d/g, "0")).width + 10;

function shortened(text, room) {
  const letters = [...text].slice(0, LABEL.widest / 4);
  while (letters.length && labelWidth(text) > room) {
    letters.pop();
    text = `${letters.join("")}…`;
  }
  return text;
}

class Chart {
  #plot = svg("svg", { "aria-hidden": true });
  #cursor = svg("g");
  #tip = html("div", { class: "tip", role: "status", hidden: true });
  #view; // what `draw` was last given
  #frame; // its scales and edges
  #step = null; // under the pointer
  #anchor = null; // where a drag began

  constructor(title, onZoom) {
    this.onZoom = onZoom;
    this.legend = html("div", { class: "legend" });
    const area = html("div", {
      class: "plot",
      tabindex: 0,
      role: "application",
      "aria-label": `Chart of ${title}. Arrow keys read values; plus, minus and zero zoom.`,
      onpointerdown: (event) => this.#press(event),
      onpointermove: (event) => this.#point(this.#stepAt(event)),
      onpointerup: (event) => this.#release(event),
      onpointercancel: () => (this.#anchor = null),
      onpointerleave: (event) => event.pointerType === "mouse" && this.#point(null),
      onblur: () => this.#point(null),
      ondblclick: () => onZoom(null),
      onkeydown: (event) => this.#key(event),
    });
    area.append(this.#plot, this.#tip);
    const caption = html("figcaption", {}, html("h2", {}, title), this.legend);
    this.element = html("figure", { "data-metric": title }, caption, area);
    new ResizeObserver(() => this.#view && this.draw(this.#view)).observe(area);
  }

  /** `view` has lines, marks, a range of steps, and the flags logarithmic and labelled. */
  draw(view) {
    this.#view = view;
    const { width, height } = this.#plot.getBoundingClientRect();
    if (width < NARROWEST) return;
    const frame = (this.#frame = this.#measure(width, height));
    const { left, right, top, bottom } = frame;
    const box = { x: left - 5, y: top - 5, width: right - left + 10, height: bottom - top + 10 };
    // A nested svg clips what it holds.
    const clipped = svg("svg", { ...box, viewBox: Object.values(box).join(" ") });
    clipped.append(...view.lines.map((line) => this.#line(line)));
    this.#plot.replaceChildren(this.#axes(), this.#marks(), clipped, this.#cursor);
    this.#point(this.#step);
  }

  #measure(width, height) {
    const { lines, range, labelled } = this.#view;
    const positive = this.#view.logarithmic && extent(lines, range, true);
    const warp = positive ? Math.log : (value) => value;
    const unwarp = positive ? Math.exp : warp;
    let [low, high] = (positive || extent(lines, range) || [0, 1]).map(warp);
    const flat = high - low <= Math.abs(high) * 1e-9; // but for the rounding of a mean
    const room = flat ? (positive ? 0 : Math.abs(high) / 2) || 0.5 : (high - low) * 0.04;
    [low, high] = [low - room, high + room];
    const [top, bottom] = [labelled ? 14 : 10, height - MARGIN.bottom];
    const count = Math.max((bottom - top) / 42, 4);
    const ticks = (positive ? logTicks : roundTicks)(unwarp(low), unwarp(high), count);
    const widths = ticks.map((tick) => tickText(tick).length * LABEL.letter + 16);
    const [left, right] = [Math.max(MARGIN.left, ...widths), width - MARGIN.right];
    const perStep = (right - left) / (range.last - range.first);
    const level = (value) => (positive && value <= 0 ? 0 : (warp(value) - low) / (high - low));
    return {
      left,
      right,
      top,
      bottom,
      perStep,
      ticks,
      x: (step) => left + (step - range.first) * perStep,
      y: (value) => bottom - clamp(level(value), -100, 100) * (bottom - top),
    };
  }

  #axes() {
    const { left, right, bottom, x, y, ticks } = this.#frame;
    const { first, last } = this.#view.range;
    const levels = ticks.flatMap((value) => [
      svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, tickText(value)),
    ]);
    const steps = roundTicks(first, last, Math.max((right - left) / 90, 3), 1).map((step) => {
      const anchor = x(step) > right - 12 ? "end" : "middle";
      return svg("text", { x: x(step), y: bottom + 18, "text-anchor": anchor }, tickText(step));
    });
    return svg("g", { class: "axes" }, levels, steps);
  }

  #line({ steps, values, smooth, lows, highs, look, dashes, loose, best }) {
    const { x, y } = this.#frame;
    const points = (of) => of.map((value, i) => `${x(steps[i]).toFixed(1)},${y(value).toFixed(1)}`);
    const dot = (step, value, r, kind) =>
      svg("circle", { class: kind, cx: x(step), cy: y(value), r });
    const room = x(steps.at(-1)) - x(steps[0]) + 10;
    const dotted = loose || values.length <= Math.min(DOTS, room / 10);
    return svg(
      "g",
      { class: `line ${look}` },
      lows &&
        svg("polygon", {
          class: "band",
          points: points(highs).concat(points(lows).reverse()).join(" "),
        }),
      !lows && smooth && svg("polyline", { class: "raw", points: points(values).join(" ") }),
      !loose &&
        svg("polyline", { points: points(smooth ?? values).join(" "), "stroke-dasharray": dashes }),
      dotted && values.map((value, i) => dot(steps[i], value, loose ? 3 : 2.5, loose && "hollow")),
      best && dot(best.step, best.score, 6, "ring"),
    );
  }

  #marks() {
    const { left, right, top, bottom, x } = this.#frame;
    const drawn = new Set();
    const rows = Array.from({ length: LABEL.rows }, () => []); // the spans that labels have taken
    const label = (mark, at) => {
      const [before, after] = [at - left, right - at];
      const leftward = labelWidth(mark.text) > after && before > after;
      const text = shortened(mark.text, Math.min(leftward ? before : after, LABEL.widest));
      const width = labelWidth(text);
      const start = leftward ? at - width : at;
      const row = rows.findIndex((spans) =>
        spans.every(([a, b]) => start > b || start + width < a),
      );
      if (row < 0) return null;
      rows[row].push([start, start + width]);
      const place = leftward ? { x: at - 6, "text-anchor": "end" } : { x: at + 6 };
      return svg("text", { ...place, y: top + 13 + row * LABEL.height }, text);
    };
    const [lines, labels] = [[], []];
    for (const mark of this.#view.marks) {
      const at = Math.round(x(mark.step)) + 0.5;
      const key = `${mark.kind} ${at} ${mark.kind === "change" && mark.text}`;
      if (at < left || at > right + 1 || drawn.has(key)) continue;
      drawn.add(key);
      const attributes = { class: `mark ${mark.kind}` };
      const minor = mark.kind === "skip" || mark.kind === "command";
      lines.push(
        svg(
          "g",
          { ...attributes, "data-step": mark.step },
          !minor && svg("line", { x1: at, x2: at, y1: top, y2: bottom }),
          svg("path", { d: `M${at - 4},${top - 7}h8l-4,7z` }),
        ),
      );
      if (this.#view.labelled && !minor) labels.push(svg("g", attributes, label(mark, at)));
    }
    return svg("g", {}, lines, labels);
  }

  #stepAt(event) {
    const { first, last } = this.#view.range;
    const offset = event.clientX - this.#plot.getBoundingClientRect().left - this.#frame.left;
    return clamp(first + offset / this.#frame.perStep, first, last);
  }

  #press(event) {
    if (event.button) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    this.#point((this.#anchor = this.#stepAt(event)));
  }

  #release(event) {
    const [anchor, step] = [this.#anchor, this.#stepAt(event)];
    this.#anchor = null;
    if (anchor !== null && Math.abs(step - anchor) * this.#frame.perStep > 8) {
      this.onZoom({ first: Math.min(anchor, step), last: Math.max(anchor, step) });
    }
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { first, last } = this.#view.range;
    const step = clamp(this.#step ?? last, first, last);
    const stride = Math.max((last - first) / (event.shiftKey ? 10 : 100), 1);
    const zoom = (by) =>
      this.onZoom({ first: step - (step - first) * by, last: step + (last - step) * by });
    const action = {
      ArrowLeft: () => this.#point(Math.max(step - stride, first)),
      ArrowRight: () => this.#point(Math.min(step + stride, last)),
      "+": () => zoom(0.5),
      "=": () => zoom(0.5),
      "-": () => zoom(2),
      0: () => this.onZoom(null),
      Escape: () => this.#point(null),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  /** Show the values and marks nearest to `step`, or nothing for null. */
  #point(step) {
    this.#step = step;
    const { lines, marks, range } = this.#view;
    this.#tip.hidden = step === null || step < range.first || step > range.last;
    if (this.#tip.hidden) return this.#cursor.replaceChildren();
    const { left, right, top, bottom, x, y } = this.#frame;
    const found = lines.map((line) => [line, nearest(line.steps, step)]);
    const near = marks.filter((mark) => Math.abs(x(mark.step) - x(step)) < 7).slice(0, 5);
    const [from, to] = [x(step), x(this.#anchor ?? step)].sort((a, b) => a - b);
    this.#cursor.replaceChildren(
      svg("rect", {
        class: "cursor",
        x: from,
        y: top,
        width: to - from || 0.1,
        height: bottom - top,
      }),
      ...found
        .filter(([line, i]) => line.steps[i] >= range.first && line.steps[i] <= range.last)
        .map(([line, i]) =>
          svg("circle", {
            class: `spot ${line.look}`,
            cx: x(line.steps[i]),
            cy: y(line.values[i]),
            r: 4,
          }),
        ),
    );
    const row = (look, name, value, remark) =>
      html(
        "p",
        {},
        html("i", { class: `dot ${look}` }),
        html("span", {}, name),
        html("b", {}, value),
        html("span", { class: "muted" }, remark),
      );
    const spread = ({ lows, highs }, i) =>
      lows ? ` (${number(lows[i], 3)} to ${number(highs[i], 3)})` : "";
    this.#tip.replaceChildren(
      ...found.map(([line, i]) =>
        row(
          line.look,
          line.label,
          number(line.values[i]),
          `at ${whole(line.steps[i])}${spread(line, i)}`,
        ),
      ),
      ...near.map((mark) => row(mark.kind, mark.text, "", `at ${whole(mark.step)}`)),
    );
    const size = this.#tip.offsetWidth;
    const place = x(step) > (left + right) / 2 ? x(step) - size - 12 : x(step) + 12;
    this.#tip.style.left = `${Math.max(Math.min(place, right + MARGIN.right - size), 0)}px`;
  }
}
