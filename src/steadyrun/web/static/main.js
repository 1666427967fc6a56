// Put the parts together, and keep them up to date.

const POLL_MILLISECONDS = 1000;

let runs = [];
const curves = new Curves();
const samples = new Samples();
const steering = embedded.live ? new Steering(refresh) : $("#steering").remove();

/** The run that the marks, panels and buttons belong to. The address names it, to outlast a reload. */
function chosenRun() {
  const name = new URLSearchParams(location.hash.slice(1)).get("run");
  return Math.max(
    runs.findIndex((run) => run.name === name),
    0,
  );
}

function choose(index) {
  history.replaceState(null, "", `#${new URLSearchParams({ run: runs[index].name })}`);
  render().catch(showConnection);
}

function showPanels() {
  const chosen = chosenRun();
  const run = runs[chosen];
  document.title = `${run.name} · ${run.status.state} · steadyrun`;
  for (const owner of document.querySelectorAll(".owner")) {
    show(owner, run.name, () => (runs.length > 1 ? [run.name] : []));
    owner.className = `owner ${colour(chosen)}`;
  }
  showRuns(runs, chosen, choose);
  steering?.update(run, chosen);
  showHistory(run);
  showCheckpoints(run, (step) => steering.rewind(step));
  showSettings(run);
}

async function render() {
  const chosen = chosenRun();
  showPanels();
  await Promise.all([curves.update(runs, chosen), samples.update(runs[chosen].samples, chosen)]);
}

async function refresh() {
  try {
    runs = await source.runs();
    await render();
    if (runs.length > 1) showComparison(runs);
    showConnection();
    return true;
  } catch (error) {
    // What was last heard stays on the page, but must not pass for the present.
    for (const { status } of runs) Object.assign(status, { state: "unknown", alive: false });
    if (runs.length) showPanels();
    showConnection(error);
    return false;
  }
}

async function poll() {
  const began = performance.now();
  const heard = !document.hidden && (await refresh());
  const loading = heard && runs.some((run) => run.loaded < 1);
  // The page usually shares a machine with the trainer, so it rests for most of the time.
  const worked = heard ? performance.now() - began : 0;
  const rest = clamp(4 * worked, POLL_MILLISECONDS, 10 * POLL_MILLISECONDS);
  setTimeout(poll, loading ? 0 : rest);
}

if (embedded.live) poll();
else refresh();
