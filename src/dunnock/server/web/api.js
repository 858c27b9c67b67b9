// Paths are relative, so that the page also works under a proxy's prefix.

async function request(path, body, signal) {
  // With this header the server takes the key that the browser was given as its password.
  const headers = { "Content-Type": "application/json", "X-Requested-With": "dunnock" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  const url = new URL(path, location.origin + location.pathname); // without any user:password@
  const reply = await fetch(url, { ...options, signal }).catch(unreachable);
  if (reply.status === 401) throw new Error("The API key was refused. Reload the page to enter it.");
  if (!reply.ok) {
    const said = await reply.json().catch(() => null); // a proxy's errors are not JSON
    throw new Error(said?.error?.message ?? `The server answered with status ${reply.status}.`);
  }
  return reply;
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
}

export async function call(path, body) {
  return (await request(path, body)).json();
}

// Each server-sent event of a streamed reply.
export async function* stream(path, body, signal) {
  const reply = await request(path, { ...body, stream: true }, signal);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Error("The answer was cut off.");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
