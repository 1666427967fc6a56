// The parts of the page that are text: the runs, and one run's history, samples and settings.

function showConnection(error) {
  const written = () => `Report of ${new Date(source.now() * 1000).toLocaleString()}`;
  const text = error ? `Not connected: ${error.message}` : embedded.live ? "Live" : written();
  $("#connection").className = error ? "failed" : embedded.live ? "running" : "";
  show($("#connection"), text, () => [html("i", { class: "dot" }), text]);
}

function runFacts({ step, steps, loss, lr, seconds_left: left, alive, best, saved }) {
  const fact = (name, value, remark) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value, html("small", {}, remark)));
  const age = saved && duration(Math.max(source.now() - saved.time, 0));
  return [
    fact("Step", whole(step), steps && `of ${steps % 1e5 ? whole(steps) : compact.format(steps)}`),
    fact("Loss", number(loss)),
    fact(`Best ${best?.metric ?? "score"}`, number(best?.score), best && `at ${whole(best.step)}`),
    fact("Learning rate", number(lr, 3)),
    fact("Time left", alive && present(left) ? duration(left) : "–"),
    fact("Last save", saved ? whole(saved.step) : "–", saved && `${age} ago`),
  ];
}

function showRuns(runs, chosen, choose) {
  const several = runs.length > 1;
  const card = ({ name }, index) => {
    const radio = {
      type: "radio",
      name: "run",
      checked: index === chosen,
      onchange: () => choose(index),
    };
    const title = several ? html("label", {}, html("input", radio), name) : name;
    return html(
      "article",
      { class: `card run ${colour(index)}` },
      html("div", { class: "identity" }, html("h2", {}, title), html("span")),
      html("dl"),
      html("ul"),
      html("progress", { "aria-label": "Progress" }),
    );
  };
  show(
    $("#runs"),
    runs.map((run) => run.name),
    () => runs.map(card),
  );
  runs.forEach(({ status, problems, loaded }, index) => {
    const part = (selector) => $("#runs").children[index].querySelector(selector);
    part("span").className = `state ${status.state}`;
    show(part("span"), status.state, () => [status.state]);
    show(part("dl"), [status, Math.floor(source.now())], () => runFacts(status));
    part("progress").value = status.steps ? status.step / status.steps : 0;
    const remarks = [
      status.message,
      status.state === "dead" && "Its process ended without a word. Start it again to go on.",
      status.pending.length && `Pending: ${status.pending.join("; ")}`,
      loaded < 1 && `Reading the curves: ${Math.floor(loaded * 100)}%`,
      ...problems,
    ].filter(Boolean);
    show(part("ul"), remarks, () => remarks.map((remark) => html("li", {}, remark)));
  });
}

function showList(list, items, none, build) {
  show(list, items, () =>
    items.length ? items.map(build).reverse() : [html("li", { class: "empty" }, none)],
  );
}

function showHistory({ marks }) {
  const ordered = [...marks].sort((a, b) => a.step - b.step);
  showList($("#history"), ordered, "No commands or restarts so far.", (mark) =>
    html(
      "li",
      { title: new Date(mark.time).toLocaleString() },
      html("b", {}, whole(mark.step)),
      html("i", { class: `dot ${mark.kind}` }),
      html(mark.undone ? "del" : "span", {}, mark.text),
    ),
  );
}

function showCheckpoints({ checkpoints, status }, rewind) {
  const rows = checkpoints.map((row) => ({
    ...row,
    open: embedded.live && status.alive && row.resumable,
  }));
  showList($("#checkpoints"), rows, "None yet.", ({ step, size, best, resumable, open }) =>
    html(
      "li",
      {},
      html("b", {}, whole(step)),
      html("span", { class: "muted" }, size, !resumable && ", weights alone"),
      best && html("span", { class: "state best" }, "best"),
      open &&
        html(
          "button",
          { "aria-label": `Rewind to step ${step}`, onclick: () => rewind(step) },
          "Rewind",
        ),
    ),
  );
}

function showSettings({ notes, settings, model, environment }) {
  const spelled = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const pairs = (list, values) =>
    show(list, values, () =>
      Object.entries(values)
        .filter(([, value]) => value !== null)
        .flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, spelled(value))]),
    );
  pairs($("#settings"), { ...settings, notes: null });
  pairs($("#environment"), { ...model, ...environment });
  $("#notes").hidden = !notes;
  show($("#notes p"), notes, () => [notes]);
}

class Samples {
  #files = [];
  #run = 0;
  #pinned = null; // the name of the chosen file; null follows the latest
  #wanted = "";

  constructor() {
    $("#sample-choice").oninput = ({ target: { valueAsNumber: index } }) => {
      this.#pinned = index < this.#files.length - 1 ? this.#files[index].name : null;
      this.update(this.#files, this.#run).catch(showConnection);
    };
  }

  async update(files, run) {
    [this.#files, this.#run] = [files, run];
    $("#samples").hidden = !files.length;
    if (!files.length) return;
    const file = files.find(({ name }) => name === this.#pinned) ?? files.at(-1);
    const choice = { max: files.length - 1, value: files.indexOf(file), hidden: files.length < 2 };
    Object.assign($("#sample-choice"), choice, { ariaValueText: `step ${file.step}` });
    const wanted = (this.#wanted = JSON.stringify([run, file]));
    if (shownFrom.get($("#sample-texts")) === JSON.stringify(wanted)) return;
    const records = await source.sample(run, file.name);
    if (wanted !== this.#wanted) return;
    $("#sample-step").textContent = `step ${whole(file.step)}`;
    show($("#sample-texts"), wanted, () =>
      records.flatMap(({ prompt, text, copied }) => [
        html("p", { class: "text sample", tabindex: 0 }, html("b", {}, prompt), String(text)),
        copied?.tokens > 0 &&
          html(
            "p",
            { class: "muted copied", title: copied.text },
            `Longest span copied from the training text: ${copied.tokens} token${copied.tokens > 1 ? "s" : ""}`,
          ),
      ]),
    );
  }
}
