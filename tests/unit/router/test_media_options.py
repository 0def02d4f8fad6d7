"""Options that go to an encoder with each of a request's items."""


async def test_options_that_would_be_copied_for_each_item_have_a_bound(stack):
    images = [stack.image(b"%d" % index) for index in range(4)]
    answer = await stack.ask(*images, mm_processor_kwargs={"mine": ["a" * 4000] * 20})
    assert (answer.status, "mm_processor_kwargs" in answer.error, stack.encoder.calls) == (400, True, [])
    assert (await stack.ask(*images, mm_processor_kwargs={"mine": ["a" * 4000] * 10})).status == 200
