import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, getToolName, isToolUIPart } from "ai";
import { createRoot } from "react-dom/client";

const api = "/chat/ai-sdk/default";
const headers = { Authorization: "Bearer key-of-customer-1" };
const id = (localStorage.chat ??= crypto.randomUUID());
const transport = new DefaultChatTransport({ api, headers });

function show(part) {
  if (!isToolUIPart(part)) return part.text;
  // The customer's next message ends the tool's wait, and reaches the agent.
  if (getToolName(part) === "ask_customer") return `${part.input.question} `;
  return `[${getToolName(part)}: ${part.state === "input-available" ? "waiting" : part.state.replace("output-", "")}] `;
}

function Desk({ earlier }) {
  // With `resume`, a reload picks up an answer that is under way.
  const { messages, sendMessage, resumeStream, error } = useChat({ id, messages: earlier, transport, resume: true });

  return (
    <form action={(form) => void sendMessage({ text: form.get("text") })}>
      {messages.map((message) => (
        <p key={message.id}>
          <b>{message.role}:</b> {message.parts.map(show)}
        </p>
      ))}
      {error && (
        <p>
          {error.message} <input type="button" value="Reconnect" onClick={() => resumeStream()} />
        </p>
      )}
      <input name="text" aria-label="Message" required /> <button>Send</button>
      <input type="button" value="Stop" onClick={() => fetch(`${api}/${id}/stop`, { method: "POST", headers })} />
    </form>
  );
}

fetch(`${api}/${id}/messages`, { headers })
  .then((response) => response.json())
  .then((earlier) => createRoot(document.getElementById("root")).render(<Desk earlier={earlier} />));
