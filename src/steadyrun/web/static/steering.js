// The buttons. Each sends the words of `steadyrun send`, and shows the answer or the refusal.

class Steering {
  #run;
  #index = 0;
  #waiting = new Set(); // commands that have no answer yet, and are not sent again
  #answers = []; // for each run, its latest command and what became of it

  constructor(onAnswer) {
    this.onAnswer = onAnswer;
    const submit = (form, action) => {
      $(form).onsubmit = (event) => {
        event.preventDefault();
        action(event.target.elements);
      };
    };
    submit("#set", ({ setting, value }) =>
      this.#send({ words: ["set", `${setting.value}=${value.value.trim()}`] }),
    );
    submit("#sample", ({ prompt }) =>
      this.#send({ words: prompt.value ? ["sample", `prompt=${prompt.value}`] : ["sample"] }),
    );
    submit("#other", ({ line, at }) =>
      this.#send({ line: line.value.trim(), at: at.value ? at.valueAsNumber : null }),
    );
    $("#set select").onchange = () => {
      $("#set input").value = "";
      this.#describeSetting();
    };
    $("#actions").onclick = ({ target: { value: command } }) => {
      const question = `Save and stop ${this.#run.name}? It cannot be started again from this page.`;
      if (command && (command !== "stop" || confirm(question))) this.#send({ words: [command] });
    };
    // An answer may come between the two clicks of a double click.
    const ignoreRepeat = (event) => {
      if (event.detail < 2 || !event.target.closest("button")) return;
      event.preventDefault();
      event.stopPropagation();
    };
    $("#steering").addEventListener("click", ignoreRepeat, { capture: true });
  }

  update(run, index) {
    [this.#run, this.#index] = [run, index];
    const { alive, state, variables } = run.status;
    $("#steering").hidden = false;
    $("#steering fieldset").disabled = state === "unknown" || state === "waiting";
    for (const button of document.querySelectorAll("#actions button, #sample button")) {
      button.disabled = !alive;
    }
    $("[value=pause]").disabled = state !== "running";
    $("[value=continue]").disabled = state !== "paused";
    // A script's own loop has fewer commands and settings than a Run.
    for (const part of document.querySelectorAll("[value=eval], [value=profile], #sample")) {
      part.hidden = run.loop;
    }
    const live = Object.keys(embedded.live).filter((name) => !run.loop || name in run.settings);
    const names = [...new Set([...Object.keys(variables), "lr", ...live, ...run.shares])];
    show($("#set select"), names, () => {
      $("#set input").value = ""; // it was meant for a name that may be gone
      return names.map((name) => html("option", { value: name }, name));
    });
    this.#describeSetting();
    this.#showAnswer();
  }

  rewind(step) {
    const question = `Rewind ${this.#run.name} to step ${whole(step)}? What came after is set aside.`;
    if (confirm(question)) this.#send({ words: ["rewind", String(step)] });
  }

  #describeSetting() {
    const name = $("#set select").value;
    const { variables } = this.#run.status;
    const isVariable = Object.hasOwn(variables, name);
    $("#set input").placeholder = (isVariable ? variables : this.#run.settings)[name] ?? "value";
    $("#set").title = isVariable
      ? "a variable of the loop"
      : (embedded.live[name] ?? "this task's share of the steps");
  }

  #showAnswer() {
    const answer = this.#answers[this.#index];
    const undone = answer && this.#run.turns.slice(answer.turns).some((to) => to < answer.step);
    $("#answer").className = undone ? "undone" : (answer?.kind ?? "");
    show($("#answer"), [answer, undone], () =>
      answer
        ? [
            html("b", {}, `${answer.run}: ${answer.command}`),
            html(undone ? "del" : "p", { class: "text" }, answer.text),
            undone && html("p", {}, "The run has since gone back past that step."),
          ]
        : [],
    );
  }

  /** `command` has `words` or a `line`, and perhaps the step `at` which it is to take effect. */
  async #send(command) {
    const [index, { name, turns }] = [this.#index, this.#run];
    const key = JSON.stringify([index, command]);
    if (this.#waiting.has(key)) return;
    const spelled = command.line ?? command.words.join(" ");
    const answer = { run: name, command: spelled, turns: turns.length };
    const say = (kind, text, step) => {
      Object.assign(answer, { kind, text, step });
      this.#showAnswer();
    };
    this.#answers[index] = answer;
    this.#waiting.add(key);
    say("waiting", "Waiting for the answer…");
    try {
      const { step, message } = await source.send(index, command);
      if (step === null) say("waiting", message);
      else if (present(command.at)) say("waiting", `Scheduled for step ${whole(step)}.`);
      else say("done", `Step ${whole(step)}: ${message || "done"}`, step);
    } catch (error) {
      say("refused", error.message);
    }
    this.#waiting.delete(key);
    this.onAnswer();
  }
}
