// Requests to the console's server. Each names the store that this page was opened on.

export let about = null;

export class Unreachable extends Error {}

export async function connect() {
  about = await ask("about");
}

export const addressOf = (name, query = {}) => `api/${name}?${new URLSearchParams({ ...query, store: about?.store })}`;

export async function ask(name, query = {}, options = {}) {
  let reply, body;
  try {
    reply = await fetch(addressOf(name, query), options);
    body = await reply.blob();
  } catch {
    throw new Unreachable("The console is not answering. Start `roadscene console` again.");
  }
  if (body.type === "image/jpeg") return body;
  const result = body.type === "application/json" ? JSON.parse(await body.text()) : { error: await body.text() };
  if (!reply.ok) throw new Error(result.error);
  return result;
}

export const tell = (name, body = {}, options = {}) => ask(name, {}, { method: "POST", body: JSON.stringify(body), ...options });
