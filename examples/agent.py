"""An ordinary agent: stridewise train --model MODEL --data arithmetic --agent examples/agent.py:agent"""

import json
import re

from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
CALCULATOR = {"name": "calculator", "description": "Add and subtract, as in 12+30-5.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": CALCULATOR}]
CLIENT = OpenAI(api_key="unset")  # Making a client is slow, so the episodes share one.


def calculator(arguments):
    expression = str(json.loads(arguments).get("expression")).replace(" ", "")
    if not re.fullmatch(r"-?\d{1,99}([-+]\d{1,99})*", expression):
        return "Error: write a sum of whole numbers."
    return str(sum(map(int, re.findall(r"-?\d+", expression))))


def agent(row, endpoint):
    client = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = [{"role": "user", "content": row["question"]}]
    while True:
        reply = client.chat.completions.create(model=endpoint.model, messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": calculator(call.function.arguments)})
