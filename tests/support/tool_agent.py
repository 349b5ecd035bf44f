"""A user's own agent with one tool, which starts without a slow import."""

import json

import httpx
from harbor.agents.base import BaseAgent

_PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
_BASH = {"type": "function", "function": {"name": "bash", "description": "Runs it.", "parameters": _PARAMETERS}}


class ToolAgent(BaseAgent):
    def __init__(self, api_base, api_key, **harbor_arguments):
        super().__init__(**harbor_arguments)
        self._client_options = {"base_url": api_base, "headers": {"Authorization": f"Bearer {api_key}"}}

    @staticmethod
    def name():
        return "tool-agent"

    def version(self):
        return "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        messages = [{"role": "user", "content": instruction.strip()}]
        async with httpx.AsyncClient(**self._client_options, timeout=None, trust_env=False, verify=False) as client:
            while True:
                response = await client.post("/chat/completions", json={"messages": messages, "tools": [_BASH]})
                reply = response.raise_for_status().json()["choices"][0]["message"]
                if not reply.get("tool_calls"):
                    return
                messages.append(reply)
                for call in reply["tool_calls"]:
                    result = await environment.exec(json.loads(call["function"]["arguments"])["command"])
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result.stdout or "ok"})
