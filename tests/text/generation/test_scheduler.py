"""For any conversations and any pool, every sequence finishes and reads only its own tokens."""

from hypothesis import given, settings, strategies as st

from trainer.text.generation.block_manager import NULL_PAGE, BlockManager, Copy, Prefill, Prefix, pages_needed
from trainer.text.generation.generator import Request, SamplingParams
from trainer.text.generation.kv_cache import prefill_chunks
from trainer.text.generation.scheduler import Scheduler
from trainer.text.kernels.types import PAGE_SIZE, LogitsProcessor
from trainer.text.types import Prompt

MOST, RESULT = 40, ["result"] * 5
PARAMS = SamplingParams(LogitsProcessor(()), MOST)
SYSTEM = Prefix(("system",) * PAGE_SIZE)
# A prompt's length, and where each of its completions stops.
GROUPS = st.lists(
    st.tuples(st.integers(1, 50), st.lists(st.integers(1, MOST), min_size=1, max_size=5)),
    min_size=1,
    max_size=6,
)


def cell(pages, position):
    return pages[position // PAGE_SIZE], position % PAGE_SIZE


def test_an_agents_prompt_has_the_same_prefills_whatever_the_cache_holds():
    def prefills(scheduler, *lengths, last=1):
        prompt = Prompt([*range(lengths[-1] - 2), -last, 0])
        scheduler.add(Request(prompt, 0, PARAMS, 0, 0, prompt_lengths=lengths, common_length=PAGE_SIZE + 3))
        found = [
            (each.cached, len(each.tokens)) for each in scheduler.schedule(1) if isinstance(each, Prefill)
        ]
        scheduler.running[0].ids.append(7)
        scheduler.finish(scheduler.running[0], 1)
        return found

    warm, cold = (Scheduler(1, BlockManager(99), fixed_rows=True) for _ in range(2))
    whole = [(0, PAGE_SIZE), (PAGE_SIZE, 39), (39, 59), (59, 79)]
    assert prefills(cold, 40, 60, 80) == prefills(warm, 40, 60, 80) == whole
    assert prefills(warm, 40, 60, 80, last=2) == whole[-1:]  # another follow-up of the second turn
    assert prefills(warm, 40, 70) == [(39, 69)]
    assert prefills(warm, 30) == [(PAGE_SIZE, 29)]  # a sub-agent with the same system prompt
    assert prefills(warm, 40, 60, 80) == whole[2:]


def execute(operations, cache, one_by_one):
    """Do to a dict what `ModelRunner.execute` does to the cache, and count the tokens that are prefilled."""
    prefilled = 0
    for together in [[each] for each in operations] if one_by_one else [operations]:
        for chunk in prefill_chunks([each for each in together if isinstance(each, Prefill)], 23):
            for prefill, positions in chunk:
                cache |= {cell(prefill.pages, n): prefill.tokens[n] for n in positions}
                prefilled += len(positions)
        for each in (each for each in together if not isinstance(each, Prefill)):
            if isinstance(each, Copy):
                cache |= {(each.target, n): cache.get((each.source, n)) for n in range(PAGE_SIZE)}
            elif each.is_out:
                each.table.swapped = [
                    cache.get(cell(each.pages, n)) for n in range(len(each.pages) * PAGE_SIZE)
                ]
            else:
                cache |= {cell(each.pages, n): value for n, value in enumerate(each.table.swapped)}
    return prefilled


@settings(max_examples=250, derandomize=True, deadline=None)
@given(GROUPS, st.integers(1, 8), st.sampled_from([1, 5, 16]), st.sampled_from([0, 4, None]), st.booleans())
def test_a_simulated_cache_always_holds_each_sequences_tokens(groups, rows, steps, spare_pages, has_turns):
    """A request's seed is where it stops. With turns, rows are fixed, and a second turn follows the first."""
    longest = PAGE_SIZE + max(length for length, _ in groups) + 2 * MOST + len(RESULT)
    pages = pages_needed(rows, longest) if spare_pages is None else pages_needed(1, longest) + spare_pages
    blocks, cache, prefilled, firsts = BlockManager(pages), {}, 0, []
    scheduler = Scheduler(rows, blocks, fixed_rows=has_turns, common=SYSTEM if has_turns else None)
    for number, (length, ends) in enumerate(groups):
        prompt = Prompt([*SYSTEM.ids * has_turns, *((number, n) for n in range(length))])
        for end in ends:
            firsts.append(Request(prompt, end, PARAMS, len(firsts), len(firsts) if has_turns else None))
            scheduler.add(firsts[-1])
    while unfinished := len(scheduler.running + scheduler.waiting):
        prefilled += execute(scheduler.schedule(steps), cache, has_turns)
        assert 0 < len(scheduler.running) <= rows
        assert has_turns or spare_pages is not None or len(scheduler.running) == min(rows, unfinished)
        for row, each in enumerate(scheduler.batch):
            assert not (has_turns and each) or each.request.number % rows == row
            for _ in range(min(steps, each.request.seed - len(each.ids)) if each else 0):
                cache[cell(each.pages, each.position)] = each.last_token
                each.ids.append((id(each), len(each.ids)))
        for each in list(scheduler.running):
            request = each.request
            assert NULL_PAGE not in each.pages
            assert [cache[cell(each.pages, n)] for n in range(each.position)] == [
                *request.prompt.ids,
                *each.ids,
            ][:-1]
            if len(each.ids) == request.seed:
                cache[cell(each.pages, each.position - 1)] = "written after its end"
                scheduler.finish(each, len(each.ids))
                if has_turns and request in firsts:
                    prompt = request.prompt.then(each.ids + RESULT)
                    scheduler.add(Request(prompt, request.seed, PARAMS, request.number, request.conversation))
                else:
                    scheduler.end(request.number)
    while has_turns and blocks.drop_a_prefix():
        pass
    assert sorted(blocks.free_pages) == list(range(1, pages))
    assert has_turns or spare_pages is not None or prefilled == sum(length - 1 for length, _ in groups)
