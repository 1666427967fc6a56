// Where the data comes from: the server of `watch`, or the page itself in a report.

const embedded = JSON.parse($("#data").textContent);

const PATIENCE_MILLISECONDS = 15_000; // a tunnel that has lost its far end may never answer

async function request(route, fields, body) {
  const token = new URLSearchParams(location.search).get("token");
  const options = body
    ? {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify(body),
      }
    : { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) };
  let response, answer;
  try {
    response = await fetch(`/api/${route}?${new URLSearchParams({ ...fields, token })}`, options);
    answer = await response.json();
  } catch {
    const doubt = body ? " The command may have reached the run." : "";
    throw new Error(`steadyrun watch is not answering.${doubt}`);
  }
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const source = embedded.live
  ? {
      now: () => Date.now() / 1000,
      runs: () => request("runs"),
      curves: (run, range) => request("curves", { run, ...range }),
      sample: (run, name) => request("sample", { run, name }),
      send: (run, command) => request("command", { run }, command),
    }
  : {
      now: () => embedded.time,
      runs: async () => embedded.runs,
      curves: async (run) => embedded.curves[run],
      sample: async (run, name) => embedded.samples[name],
    };
