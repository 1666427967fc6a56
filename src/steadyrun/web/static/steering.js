// The buttons. Each sends the words of `steadyrun send`, and shows the answer or the refusal.

class Steering {
  #run;
  #index = 0;
  #waiting = new Set(); // so that a double click sends once

  constructor(onAnswer) {
    this.onAnswer = onAnswer;
    $("#steering").hidden = false;
    const submit = (form, action) => {
      $(form).onsubmit = (event) => {
        event.preventDefault();
        action(event.target.elements);
      };
    };
    submit("#set", ({ setting, value }) =>
      this.#send(["set", `${setting.value}=${value.value.trim()}`]),
    );
    submit("#sample", ({ prompt }) =>
      this.#send(prompt.value ? ["sample", `prompt=${prompt.value}`] : ["sample"]),
    );
    submit("#other", ({ words, at }) =>
      this.#send(words.value.trim().split(/\s+/), at.value ? at.valueAsNumber : null),
    );
    $("#set select").onchange = () => {
      $("#set input").value = "";
      this.#describeSetting();
    };
    $("#actions").onclick = ({ target: { value: command } }) => {
      const question = `Save and stop ${this.#run.name}? It cannot be started again from this page.`;
      if (command && (command !== "stop" || confirm(question))) this.#send([command]);
    };
  }

  update(run, index, several) {
    [this.#run, this.#index] = [run, index];
    const { alive, state } = run.status;
    $("#steered").textContent = several ? run.name : "";
    for (const button of document.querySelectorAll("#actions button, #sample button")) {
      button.disabled = !alive;
    }
    const [pause, resume] = [$("[value=pause]"), $("[value=continue]")];
    const [away, instead] = state === "paused" ? [pause, resume] : [resume, pause];
    const focused = document.activeElement === away;
    [away.hidden, instead.hidden] = [true, false];
    if (focused) instead.focus();
    const names = [...new Set(["lr", ...Object.keys(embedded.live), ...run.shares])];
    show($("#set select"), names, () => names.map((name) => html("option", {}, name)));
    this.#describeSetting();
  }

  rewind(step) {
    const question = `Rewind ${this.#run.name} to step ${whole(step)}? What came after is set aside.`;
    if (confirm(question)) this.#send(["rewind", String(step)]);
  }

  #describeSetting() {
    const name = $("#set select").value;
    $("#set input").placeholder = this.#run.settings[name] ?? "value";
    $("#set").title = embedded.live[name] ?? "this task's share of the steps";
  }

  async #send(words, at = null) {
    const key = JSON.stringify([this.#index, words, at]);
    if (this.#waiting.has(key)) return;
    const say = (kind, text) =>
      Object.assign($("#answer"), { className: `text ${kind}`, textContent: text });
    const command = words[0] === "sample" ? "sample" : words.join(" ");
    this.#waiting.add(key);
    say("waiting", `Waiting for the answer to ${command}…`);
    try {
      const { step, message } = await source.send(this.#index, words, at);
      say("done", step === null ? message : `Step ${whole(step)}: ${message || `${command} done`}`);
    } catch (error) {
      say("refused", error.message);
    }
    this.#waiting.delete(key);
    this.onAnswer();
  }
}
