"""For any requests and any pool, every sequence finishes and reads only its own tokens."""

from hypothesis import given, settings, strategies as st

from trainer.text.generation.generator import Request, SamplingParams
from trainer.text.generation.kv_cache import prefill_chunks
from trainer.text.generation.scheduler import NULL_PAGE, Scheduler, pages_needed
from trainer.text.kernels.types import PAGE_SIZE, LogitsProcessor

MOST = 40
PARAMS = SamplingParams(LogitsProcessor(()), MOST)
# A prompt's length, and where each of its completions stops.
GROUPS = st.lists(
    st.tuples(st.integers(1, 50), st.lists(st.integers(1, MOST), min_size=1, max_size=5)),
    min_size=1,
    max_size=6,
)


def cell(pages, position):
    return pages[position // PAGE_SIZE], position % PAGE_SIZE


@settings(max_examples=150, derandomize=True, deadline=None)
@given(GROUPS, st.integers(1, 8), st.sampled_from([1, 5, 16]), st.sampled_from([0, 4, None]))
def test_a_simulated_cache_always_holds_each_sequences_tokens(groups, slots, steps, spare_pages):
    longest = max(length for length, _ in groups) + MOST
    pages = pages_needed(slots, longest) if spare_pages is None else pages_needed(1, longest) + spare_pages
    scheduler, cache, unfinished, prefilled = Scheduler(slots, pages), {}, 0, 0
    for number, (length, ends) in enumerate(groups):
        scheduler.add(Request([(number, n) for n in range(length)], ends, PARAMS))
        unfinished += len(ends)
    while unfinished:
        schedule = scheduler.schedule(steps)
        assert 0 < len(scheduler.running) <= slots
        assert spare_pages is not None or len(scheduler.running) == min(slots, unfinished)
        for chunk in prefill_chunks(schedule.prefills, 23):
            for prefix, positions in chunk:
                cache |= {cell(prefix.pages, n): prefix.tokens[n] for n in positions}
                prefilled += len(positions)
        for source, target in schedule.copies:
            cache |= {(target, n): cache.get((source, n)) for n in range(PAGE_SIZE)}
        for each in list(scheduler.running):
            end = each.request.seeds[each.index]
            for _ in range(min(steps, end - len(each.ids))):
                cache[cell(each.pages, each.position)] = each.last_token
                each.ids.append((id(each), len(each.ids)))
        for each in list(scheduler.running):
            assert NULL_PAGE not in each.pages
            assert [cache[cell(each.pages, n)] for n in range(each.position)] == [
                *each.request.prompt,
                *each.ids,
            ][:-1]
            if len(each.ids) == each.request.seeds[each.index]:
                scheduler.finish(each)
                unfinished -= 1
    assert sorted(scheduler.free_pages) == list(range(1, pages))
    assert spare_pages is not None or prefilled == sum(length - 1 for length, _ in groups)
