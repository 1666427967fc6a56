// Where the data comes from: the server of `watch`, or the page itself in a report.

const embedded = JSON.parse($("#data").textContent);

async function request(route, fields, body) {
  const token = new URLSearchParams(location.search).get("token");
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const address = `/api/${route}?${new URLSearchParams({ ...fields, token })}`;
  const response = await fetch(address, options).catch(() => {
    throw new Error("steadyrun watch is not answering.");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const source = embedded.live
  ? {
      now: () => Date.now() / 1000,
      runs: () => request("runs"),
      curves: (run, zoom) => request("curves", { run, ...zoom }),
      sample: (run, name) => request("sample", { run, name }),
      send: (run, words, at) => request("command", { run }, { words, at }),
    }
  : {
      now: () => embedded.time,
      runs: async () => embedded.runs,
      curves: async (run) => embedded.curves[run],
      sample: async (run, name) => embedded.samples[name],
    };
