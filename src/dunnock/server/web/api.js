// Calls to the server. Paths are relative, so that the page also works under a proxy's prefix.

export const UNREACHABLE = "unreachable";
export const TOO_LONG = "context_length_exceeded";

// `code` is the server's, or UNREACHABLE.
function failure(message, code) {
  return Object.assign(new Error(message), { code });
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : failure("The server cannot be reached.", UNREACHABLE);
}

async function request(path, body, { signal, onWarning }) {
  // With this header the server takes the key that the browser was given as its password.
  const headers = { "Content-Type": "application/json", "X-Requested-With": "dunnock" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  const url = new URL(path, location.origin + location.pathname); // This drops any user:password@.
  const reply = await fetch(url, { ...options, signal, cache: "no-store" }).catch(unreachable);
  if (reply.status === 401) {
    throw failure("The API key was refused. Reload the page, and enter it as the password.");
  }
  if (!reply.ok) {
    const said = (await reply.json().catch(() => null))?.error; // A proxy's errors are not JSON.
    throw failure(said?.message ?? `The server answered with status ${reply.status}.`, said?.code);
  }
  if (reply.headers.has("Dunnock-Warning")) onWarning?.(reply.headers.get("Dunnock-Warning"));
  return reply;
}

export async function call(path, body, options = {}) {
  return (await request(path, body, options)).json().catch(unreachable);
}

// Yields each server-sent event of a streamed reply.
export async function* stream(path, body, options) {
  const reply = await request(path, { ...body, stream: true }, options);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw failure("The connection closed before the answer ended.", UNREACHABLE);
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}
