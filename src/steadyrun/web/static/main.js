// Put the parts together, and keep them up to date.

const POLL_MILLISECONDS = 1000;

let runs = [];
let chosen = 0; // the run that the marks, panels and buttons belong to
const curves = new Curves();
const samples = new Samples();
const steering = embedded.live ? new Steering(refresh) : $("#steering").remove();

async function render() {
  const run = runs[chosen];
  document.title = `${run.name} · ${run.status.state} · steadyrun`;
  showRuns(runs, chosen, (index) => {
    chosen = index;
    render().catch(showConnection);
  });
  steering?.update(run, chosen, runs.length > 1);
  showHistory(run);
  showCheckpoints(run, (step) => steering.rewind(step));
  showSettings(run);
  await Promise.all([curves.update(runs, chosen), samples.update(run.samples, chosen)]);
}

async function refresh() {
  try {
    runs = await source.runs();
    await render();
    showConnection();
    return true;
  } catch (error) {
    showConnection(error);
    return false;
  }
}

async function poll() {
  const began = performance.now();
  const loading = !document.hidden && (await refresh()) && runs.some((run) => run.loaded < 1);
  // The page usually shares a machine with the trainer, so it rests for most of the time.
  const rest = clamp(4 * (performance.now() - began), POLL_MILLISECONDS, 10 * POLL_MILLISECONDS);
  setTimeout(poll, loading ? 0 : rest);
}

if (embedded.live) poll();
else refresh();
