"""The lower bound on the time of a client of OpenAI's SDK: its lowest-level call in a loop."""

import asyncio
import json
import sys

import httpx2
import openai

BODY = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "x" * 70}] * 12}).encode()


async def send_requests(count: int) -> None:
    remaining = iter(range(count))
    async with openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient()) as client:

        async def send_until_done() -> None:
            for _ in remaining:
                (await client.post("/chat/completions", content=BODY, cast_to=httpx2.Response)).json()

        await asyncio.gather(*(send_until_done() for _ in range(64)))


if __name__ == "__main__":
    asyncio.run(send_requests(int(sys.argv[1])))
