// Two turns with Vercel's AI SDK, whose default provider uses the Responses API: exchange.mjs URL
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const cities = [];
const weather = tool({
  description: "Today's weather.",
  inputSchema: z.object({ city: z.string(), days: z.int().optional() }),
  execute: async ({ city }) => cities.push(city) && "drizzle",
});
const model = createOpenAI({ baseURL: process.argv[2], apiKey: "none" })("any");
const options = { model, tools: { weather }, stopWhen: stepCountIs(3) };

const messages = [{ role: "user", content: "What is the weather in Oban?" }];
const first = streamText({ ...options, messages });
const answer = await first.text;
messages.push(...(await first.response).messages, { role: "user", content: "Thanks." });
const second = await generateText({ ...options, messages });
console.log(JSON.stringify([...cities, answer, second.text]));
