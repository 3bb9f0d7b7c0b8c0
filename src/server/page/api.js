// Calls the server that the page came from. Addresses are relative, so any prefix will do.

export class ServerError extends Error {
  // `status` is 0 when no answer came. `details` is the error object of the answer.
  constructor(status, details) {
    super(details.message);
    Object.assign(this, { status, details });
  }
}

let apiKey = "";

export function setApiKey(key) {
  apiKey = key;
}

async function call(path, options = {}) {
  const headers = { ...options.headers };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError(0, { message: "The server can't be reached." });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = `The server answered with status ${response.status}.`;
  throw new ServerError(response.status, body?.error?.message ? body.error : { message });
}

export async function getJson(path) {
  return (await call(path)).json();
}

// Yields the chunks of a chat completion.
export async function* streamChat(request, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...request, stream: true, timings_per_token: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(0, { message: "The connection to the server was lost." });
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(response.status, chunk.error);
      yield chunk;
    }
  }
}
