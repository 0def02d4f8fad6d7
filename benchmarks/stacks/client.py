"""Sends requests with the client of `vllm bench serve`.

The command itself is no fit: it takes longer to start than a turn lasts, and stacks could not alternate by request.
"""

import asyncio
import time
from collections.abc import Sequence

import aiohttp
from vllm.benchmarks.lib.endpoint_request_func import ASYNC_REQUEST_FUNCS, RequestFuncInput, RequestFuncOutput

from benchmarks.stacks.servers import Stack
from benchmarks.stacks.workloads import Question

TOKENS_ALONE, TOKENS_UNDER_LOAD = 2, 16
PAUSE = 0.03
"""Before a turn, so that the last stack has tidied up."""


class Client:
    def __init__(self, model: str, session: aiohttp.ClientSession) -> None:
        self._model, self._session = model, session

    async def alone(self, stack: Stack, question: Question) -> RequestFuncOutput:
        await asyncio.sleep(PAUSE)
        return await self._ask(stack, question, TOKENS_ALONE)

    async def requests_a_second(self, stack: Stack, questions: Sequence[Question], clients: int) -> float:
        waiting = iter(questions)

        async def keep_asking() -> None:
            for question in waiting:
                await self._ask(stack, question, TOKENS_UNDER_LOAD)

        await asyncio.sleep(PAUSE)
        start = time.perf_counter()
        await asyncio.gather(*(keep_asking() for _ in range(clients)))
        return len(questions) / (time.perf_counter() - start)

    async def _ask(self, stack: Stack, question: Question, tokens: int) -> RequestFuncOutput:
        request = RequestFuncInput(
            prompt="",
            prompt_len=0,
            chat_messages=[{"role": "user", "content": question}],
            api_url=f"{stack.url}/v1/chat/completions",
            model=self._model,
            output_len=tokens,
            ignore_eos=True,
            extra_body={"temperature": 0},
        )
        answer = await ASYNC_REQUEST_FUNCS["openai-chat"](request, self._session)
        if not answer.success or answer.output_tokens != tokens:
            raise RuntimeError(f"{stack.name} gave {answer.output_tokens} of {tokens} tokens: {answer.error}")
        return answer
