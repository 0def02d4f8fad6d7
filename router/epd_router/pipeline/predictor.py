"""The predictor records each call that the pipeline makes in the ledger, and learns from the responses' `usage`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from epd_connector.contracts.keys import ClusterKey
from epd_router.api.response_formats import JsonResponse
from epd_router.engine_client.engine import Engine
from epd_router.pipeline.context import Attempt, RequestContext
from epd_router.pipeline.prompts import Reading, read_prompt
from epd_router.prediction.ledger import Called, EncoderCalled, Ended, FirstToken, Reserved
from epd_router.prediction.overlap import Early
from epd_router.prediction.prompt import Prompt
from epd_router.prediction.token_counts import TokenCounter
from epd_router.scheduling.types import UNSPLIT, SchedulingResult
from epd_router.state.endpoints import EndpointRegistry
from epd_router.state.ledgers import Ledgers, now

_EVENTS_WITHOUT_A_TOKEN = 2


class EncoderCalls:
    """These are the calls for one request's items, counted as one for each encoder that was chosen."""

    def __init__(self, predictor: "Predictor", context: RequestContext, attempt: Attempt) -> None:
        result, self._encoded_at = attempt.result, attempt.encoded_at
        self._predictor, self._context, self._encoder_of = predictor, context, result.encoder_of
        self._left = Counter(result.encoder_of.values())
        self.numbers = {encoder: predictor.ledgers.next_call() for encoder in self._left}
        for encoder, number in self.numbers.items():
            items = [item for item in predictor.prompt_of(context).items if result.encoder_of.get(item.id) == encoder]
            predictor.ledgers.record(EncoderCalled(number, encoder.target, items))

    def done(self, item_id: str, response: JsonResponse | None) -> None:
        """Take note of an item's end. An encoder's time counts only if it has encoded all that it was chosen for."""
        self._encoded_at[item_id] = now()
        if response:
            self._predictor.learn_item(self._context, item_id, response)
        if not (encoder := self._encoder_of.get(item_id)):
            return
        self._left[encoder] -= 1
        if not response or self._context.media.encodings[item_id].encoder != encoder:
            self._predictor.ledgers.record(Ended(self.numbers[encoder]))
        elif not self._left[encoder]:
            self._predictor.ledgers.record(FirstToken(self.numbers[encoder]))


class Predictor:
    """This turns requests, attempts and responses into the plain values of `prediction/`."""

    def __init__(self, endpoints: EndpointRegistry, ledgers: Ledgers, key: ClusterKey) -> None:
        self._key = key.derive("prompt identity")
        self._endpoints, self.ledgers, self._counter = endpoints, ledgers, TokenCounter()
        self._sent_as_bytes: set[str] = set()
        """The modalities whose last encoding had no metadata that could replace the item."""
        self._bytes_a_token = 0.0
        """Of the last embeddings that were offered."""

    def tokens_in(self, size: int) -> float:
        """Return how many tokens of embeddings take so many bytes."""
        return size / self._bytes_a_token if self._bytes_a_token else math.inf

    def prompt_of(self, context: RequestContext) -> Prompt:
        return self.reading_of(context).prompt

    def reading_of(self, context: RequestContext) -> Reading:
        if not context.reading:
            most_tokens, priority = self._endpoints.max_model_len, context.stats.tenant.priority
            request, media = context.request, context.media
            context.reading = read_prompt(request, media, self._counter, most_tokens, priority, self._key)
        return context.reading

    def arrive(self, context: RequestContext) -> bool:
        """Count a new request's work. Return whether that must be done by its time instead, with `count_time`."""
        if not context.request.generates:
            return False
        prompt, stats = self.prompt_of(context), context.stats
        stats.prompt_tokens, stats.item_tokens = prompt.tokens, [item.tokens for item in prompt.items]
        if not context.request.needs_one_engine:
            self.ledgers.meter.add(prompt)
        return context.request.needs_one_engine

    def count_time(self, context: RequestContext) -> None:
        self.ledgers.meter.add_unsplit((now() - context.arrival) / 1000)

    def begin(self, context: RequestContext, result: SchedulingResult) -> None:
        """Take off that work what the caches of its first engines have."""
        prompt, tracker = self.prompt_of(context), self.ledgers.tracker
        if not context.request.generates:
            return
        if result.encoders:
            given = ((item, result.encoder_of.get(item.id)) for item in prompt.items)
            new = [item for item, encoder in given if encoder and item.id not in tracker.of(encoder).items.sizes]
        else:
            new = tracker.of(result.prompt_engine).uncached(prompt.items, result.cached)
        if not context.request.needs_one_engine:
            encode = sum(item.encode_work for item in new)
            self.ledgers.meter.discount(prompt, result.cached, encode, result.prompt_engine, result.decode)
        context.stats.cached_tokens = result.cached
        context.stats.item_tokens = [item.tokens for item in prompt.items if item.end > result.cached]

    def expects_metadata(self, prompt: Prompt) -> bool:
        return not any(item.modality in self._sent_as_bytes for item in prompt.items)

    @contextmanager
    def encoding(self, context: RequestContext, attempt: Attempt) -> Iterator[EncoderCalls]:
        calls = EncoderCalls(self, context, attempt)
        # Items that are pushed cannot have their consumer chosen again.
        end_reservation = None if attempt.embeddings.is_shareable else self.reserve(context, attempt.result)
        try:
            yield calls
        finally:
            for number in calls.numbers.values():
                self.ledgers.record(Ended(number))
            if end_reservation:
                end_reservation()

    def reserve(
        self, context: RequestContext, result: SchedulingResult, *, is_prefilled: bool = False
    ) -> Callable[[], None]:
        """Hold the request's place on the engine of its next stage. Return what ends that, which can be repeated."""
        number, engine = self.ledgers.next_call(), result.decode if is_prefilled else result.prompt_engine
        responds = is_prefilled or not result.prefill
        self.ledgers.record(Reserved(number, engine.target, self.prompt_of(context), responds, is_prefilled))

        def end() -> None:
            if number in self.ledgers.own.bookings:
                self.ledgers.record(Ended(number))

        return end

    def learn_item(self, context: RequestContext, item_id: str, response: JsonResponse) -> None:
        """Read an encoder's response, whose prompt was the item alone."""
        part = context.media.part_of(item_id)
        item, encoding = (part.modality, context.media.item_of(part).size), context.media.encodings[item_id]
        if tokens := response.tokens()[0]:
            self._counter.learn(0, [item], tokens)
            self._bytes_a_token = encoding.size / tokens
        if encoding.metadata:
            self._sent_as_bytes.discard(part.modality)
        else:
            self._sent_as_bytes.add(part.modality)

    def call(self, context: RequestContext, attempt: Attempt, engine: Engine, *, responds: bool) -> float | None:
        """Record a call to prefill or decode. Return how long its prompt should take, if no first token will show that.

        A response that is not streamed shows none, and on a full engine it comes only after a wait for room.
        """
        self.end(attempt)
        attempt.call, attempt.output = self.ledgers.next_call(), 0
        # A continuation's first token also waits for the output so far, so its time would teach a wrong speed.
        is_watched = not responds or (context.request.shows_each_token and not context.migration)
        prefill = attempt.result.prefill if attempt.kv else None
        self.ledgers.record(
            Called(
                attempt.call,
                engine.target,
                self.prompt_of(context),
                [encoder.target for encoder in attempt.encoders],
                has_bytes=not (context.media.by_metadata or (prefill and attempt.replaces_media)),
                prefill=prefill.target if prefill else "",
                responds=responds,
                is_watched=is_watched,
                early=_early(attempt, responds=responds),
            )
        )
        booking = self.ledgers.own.bookings.get(attempt.call)
        return (booking.due - now()) / 1000 if booking and not (is_watched and booking.has_room) else None

    def first_token(self, attempt: Attempt) -> None:
        if (booking := self.ledgers.own.bookings.get(attempt.call)) and booking.is_watched:
            self.ledgers.record(FirstToken(attempt.call))

    def overdue(self, attempt: Attempt) -> float:
        """Return how many seconds ago the attempt's last call was predicted to have its first token."""
        booking = self.ledgers.own.bookings.get(attempt.call)
        return max(0.0, now() - booking.due) / 1000 if booking else 0.0

    def read_usage(self, context: RequestContext, attempt: Attempt, response: JsonResponse) -> None:
        prompt_tokens, attempt.output = response.tokens()
        if prompt_tokens and context.reading and context.stages != UNSPLIT:
            context.stats.correct_tokens(prompt_tokens)
            self._counter.learn(context.reading.text_bytes, context.reading.items, prompt_tokens)

    def complete(self, context: RequestContext, attempt: Attempt, events: int = 0) -> None:
        """Take note of a response that is whole. One that could not be split may have several sequences, or none."""
        context.stats.written = attempt.output or max(0, events - _EVENTS_WITHOUT_A_TOKEN)
        if context.stages != UNSPLIT and (booking := self.ledgers.own.bookings.get(attempt.call)):
            context.stats.output = context.stats.written if booking.is_watched else attempt.output
            self.end(attempt, context.stats.output)

    def end(self, attempt: Attempt, output: int = 0) -> None:
        """Take the attempt's last call off its engine."""
        if attempt.call:
            self.ledgers.record(Ended(attempt.call, output))
            attempt.call = 0


def _early(attempt: Attempt, *, responds: bool) -> Early | None:
    if not (call := attempt.early_decode if responds else attempt.early_prefill):
        return None
    time = now()
    if attempt.kv:
        return Early(time - call.called_at, cached=attempt.result.cached)
    return Early(time - call.called_at, {item_id: time - at for item_id, at in attempt.encoded_at.items()})
