"""A request's media items are downloaded side by side, and then encoded side by side."""

import asyncio
from collections.abc import Coroutine, Iterable


async def together(steps: Iterable[Coroutine[None, None, None]]) -> None:
    """Run the steps at once. The first error cancels the others, and is raised bare and not in a group."""
    if len(pending := list(steps)) == 1:
        await pending[0]
        return
    try:
        async with asyncio.TaskGroup() as group:
            for step in pending:
                group.create_task(step)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
