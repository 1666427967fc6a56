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
    const radio = { type: "radio", name: "run", onchange: () => choose(index) };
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
    if (several) part("input").checked = index === chosen;
    part("span").className = `state ${status.state}`;
    show(part("span"), status.state, () => [status.state]);
    show(part("dl"), [status, Math.floor(source.now())], () => runFacts(status));
    part("progress").value = status.steps ? status.step / status.steps : 0;
    const remarks = [
      status.message,
      status.state === "dead" && "Its process ended without a word. Start it again to go on.",
      status.state === "unknown" && "The page has lost touch with it. This is what it last heard.",
      status.pending.length && `Pending: ${status.pending.join("; ")}`,
      loaded < 1 && `Reading the curves: ${Math.floor(loaded * 100)}%`,
      ...problems,
    ].filter(Boolean);
    show(part("ul"), remarks, () => remarks.map((remark) => html("li", {}, remark)));
  });
}

function showComparison(runs) {
  const bests = runs.map(({ status: { best } }) => best);
  const differences = runs.map((run) => run.differences);
  const names = differences[0].map(([name]) => name);
  const { caveats } = runs[0];
  const row = ({ name }, index) => {
    const best = bests[index];
    return html(
      "tr",
      {},
      html("th", { scope: "row" }, html("i", { class: `dot ${colour(index)}` }), name),
      html(
        "td",
        {},
        html("b", {}, number(best?.score)),
        best && html("small", {}, ` ${best.metric} at ${whole(best.step)}`),
      ),
      differences[index].map(([, value]) => html("td", {}, value)),
    );
  };
  $("#comparison").hidden = false;
  show($("#comparison table"), [bests, differences], () => [
    html(
      "tr",
      {},
      ["Run", "Best", ...names].map((name) => html("th", { scope: "col" }, name)),
    ),
    ...runs.map(row),
  ]);
  const remarks = names.length ? caveats : ["Their recorded settings are the same.", ...caveats];
  show($("#comparison ul"), remarks, () => remarks.map((remark) => html("li", {}, remark)));
}

function showList(list, items, none, build) {
  show(list, items, () =>
    items.length ? items.map(build).reverse() : [html("li", { class: "empty" }, none)],
  );
}

function showHistory({ marks, reach }) {
  const rows = marks
    .map((mark) => ({ ...mark, scheduled: mark.planned && mark.step > reach }))
    .sort((a, b) => a.step - b.step);
  const item = ({ step, kind, text, time, undone, scheduled }) =>
    html(
      "li",
      { title: new Date(time).toLocaleString(), class: scheduled && "scheduled" },
      html("b", {}, whole(step)),
      html("i", { class: `dot ${kind}` }),
      html(undone ? "del" : "span", {}, text),
      scheduled && html("span", { class: "state" }, "scheduled"),
    );
  const [standing, undone] = [false, true].map((wanted) => rows.filter((r) => r.undone === wanted));
  showList($("#history"), standing, "No commands or restarts so far.", item);
  showList($("#undone ol"), undone, "", item);
  $("#undone").hidden = !undone.length;
  $("#undone summary").textContent = `${whole(undone.length)} undone or replaced`;
}

function showCheckpoints({ checkpoints, status, loop }, rewind) {
  const rows = checkpoints.map((row) => ({
    ...row,
    open: embedded.live && status.alive && row.resumable && !loop,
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

function showSettings({ notes, settings, model, environment, status: { variables } }) {
  const spelled = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const pairs = (list, values) =>
    show(list, values, () =>
      Object.entries(values)
        .filter(([, value]) => value !== null)
        .flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, spelled(value))]),
    );
  pairs($("#settings"), { ...settings, notes: null });
  pairs($("#environment"), { ...model, ...environment });
  const values = Object.entries(variables).map(([name, value]) => [name, value ?? "–"]);
  pairs($("#variables dl"), Object.fromEntries(values));
  $("#variables").hidden = !values.length;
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
    if (run !== this.#run) {
      this.#pinned = null;
      $("#sample-step").textContent = "";
      show($("#sample-texts"), null, () => []);
    }
    [this.#files, this.#run, this.#wanted] = [files, run, ""];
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
    show($("#sample-texts"), wanted, () => records.flatMap(sampleParts));
  }
}

function sampleParts({ prompt, question, text, wanted, copied }) {
  const turn = (name, words) =>
    present(words) ? [html("dt", {}, name), html("dd", { class: "text" }, String(words))] : [];
  return [
    present(question)
      ? html(
          "dl",
          { class: "sample", tabindex: 0 },
          turn("Question", question),
          turn("Answer", text),
          turn("Wanted", wanted || null), // a question that was sent has none
        )
      : html("p", { class: "text sample", tabindex: 0 }, html("b", {}, prompt), String(text)),
    copied?.tokens > 0 &&
      html(
        "p",
        { class: "muted copied", title: copied.text },
        `Longest span copied from the training text: ${copied.tokens} token${copied.tokens > 1 ? "s" : ""}`,
      ),
  ];
}
