// One user turn with the Vercel AI SDK. The conversation is kept in a file between runs.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const read = tool({
  description: "Read a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: async ({ path }) => readFileSync(path, path.endsWith(".png") ? "base64" : "utf8"),
  toModelOutput: ({ input, output }) =>
    input.path.endsWith(".png")
      ? { type: "content", value: [{ type: "image-data", data: output, mediaType: "image/png" }] }
      : { type: "text", value: output },
});

const saved = "conversation.json";
const messages = existsSync(saved) ? JSON.parse(readFileSync(saved, "utf8")) : [];
messages.push({ role: "user", content: process.argv[2] });
const result = streamText({
  model: openai("deepseek-ai/DeepSeek-V3.2"),
  messages,
  tools: { read },
  stopWhen: stepCountIs(10),
  onError: () => (process.exitCode = 1),
});
console.log(await result.text);
writeFileSync(saved, JSON.stringify([...messages, ...(await result.responseMessages)]));
