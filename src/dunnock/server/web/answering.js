// Asks the server for the answer to a conversation's last turn.
import { stream } from "./api.js";
import { chosenAnswer } from "./conversation.js";
import { counted, duration, number } from "./dom.js";
import { pictureUrl } from "./pictures.js";

async function userMessage({ text, pictures }) {
  const urls = (await Promise.all(pictures.map(pictureUrl))).filter(Boolean);
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
}

async function messagesOf(turns, system) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    messages.push(await userMessage(turn), { role: "assistant", content: chosenAnswer(turn).text });
  }
  return messages.slice(0, -1);
}

// Fills in the last turn's answer, and calls `onText` whenever it has grown.
export async function receive(turns, model, { system, ...sampling }, { onText, ...options }) {
  const answer = chosenAnswer(turns.at(-1));
  const messages = await messagesOf(turns, system);
  const body = { model, messages, ...sampling, stream_options: { include_usage: true } };
  const started = performance.now();
  let first, last, ending, tokens;
  for await (const chunk of stream("v1/chat/completions", body, options)) {
    answer.model = chunk.model; // A server with one model answers to any name.
    for (const { delta, finish_reason } of chunk.choices) {
      last = performance.now();
      first ??= last;
      ending = finish_reason;
      answer.text += delta.content ?? "";
      answer.reasoning += delta.reasoning_content ?? "";
      if (delta.content || delta.reasoning_content) onText();
    }
    tokens = chunk.usage?.completion_tokens;
  }
  const notes = [counted(tokens, "token")];
  if (tokens > 1 && last > first) {
    notes.push(`${number((1000 * (tokens - 1)) / (last - first))} tokens a second`);
  }
  notes.push(`first after ${duration(first - started)}`);
  if (ending === "length") notes.push("cut off at the limit");
  answer.note = notes.join(" · ");
}
