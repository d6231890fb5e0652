"""The scheduler and the page pools, with no device and no model."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.llm.engine.make_believe import FORBIDDEN, WRONG, Consumer, Device, answer_to, states_of
from trueno.core.errors import OutOfMemoryError, QueueFullError
from trueno.llm.engine.pages import KvPool, PagePool
from trueno.llm.engine.requests import Generation, Logits, Scoring
from trueno.llm.engine.sampling import Sampling
from trueno.llm.engine.scheduler import Scheduler, StepLimits
from trueno.llm.engine.sequences import Pools
from trueno.llm.engine.speculation import Lookup, Prediction

ROOMY = StepLimits(sequences=64, queue=1024, rows=512, logit_rows=512, draws=64, cheap_rows=64)


class Oracle:
    """A drafter that guesses right with the given odds."""

    def __init__(self, odds, chance):
        self.odds, self.chance = odds, chance

    def draft(self, wanted):
        answers = (answer_to(request.tokens, length) for request, length in wanted)
        return [[self._guess(token) for token in answer] for answer in answers]

    def _guess(self, token):
        is_right = self.chance.random() < self.odds
        return token if is_right else self.chance.choice([WRONG, FORBIDDEN])


class World:
    """Drives a scheduler as the engine does, and checks it after every round."""

    def __init__(self, kv, slots=None, limits=ROOMY):
        self.scheduler = Scheduler(Pools(kv, slots), limits)
        self.device = Device(self.scheduler)
        self.events, self.expected, self.ended, self.unread = {}, {}, [], None
        self.was_full = False

    def add(self, request, expected):
        events = []

        def deliver(event):
            events.append(event.value)
            if event.is_last:
                self.ended.append(request)

        request.deliver = deliver
        self.scheduler.add(request)
        self.events[request], self.expected[request] = events, expected
        return request

    def generate(self, prompt, max_tokens, sources=(), constrained=False, branches=()):
        consumer = Consumer(constrained)
        request = Generation(prompt, max_tokens, Sampling(), consumer, sources, branches)
        return self.add(request, answer_to(prompt, max_tokens))

    def round(self, trouble=None):
        scheduler, ended = self.scheduler, len(self.ended)
        for drafter, wanted in scheduler.wanted_drafts().items():
            for (request, _), guesses in zip(wanted, drafter.draft(wanted), strict=True):
                scheduler.propose(request, request.allowed_guesses(guesses))
        step = scheduler.plan()
        last, self.unread = self.unread, None
        assert step or last or scheduler.is_idle or len(self.ended) > ended, "it is stuck"
        self.check_pages()
        try:
            self.unread = step and (step, self.device.run(step, trouble))
        except ArithmeticError as error:
            for chunk in step.chunks:
                chunk.request.fail(error)
            scheduler.abandon(step, self.device.allocated)
        except MemoryError:
            self.was_full = True
            scheduler.abandon(step, self.device.allocated)
            scheduler.stop_growing()
        if last:
            for chunk in last[0].chunks:
                if not chunk.request.is_over:
                    chunk.request.accept(chunk, last[1])
            self.device.cut_back(last[0])
            scheduler.complete(last[0])

    def check_pages(self):
        scheduler = self.scheduler
        assert len(scheduler.running) <= scheduler.limits.sequences
        for number, pool in enumerate(scheduler.pools.kv):
            tables = [sequence.tables[number] for sequence in scheduler.running.values()]
            held = {page for t in tables for page in t.pages[t.first : t.end].tolist()}
            assert len(held) + pool.free == pool.size
            if pool.window:
                most = (pool.window + scheduler.limits.rows) // 16 + 4
                assert all(table.end - table.first <= most for table in tables)

    def finish(self):
        for _ in range(5000):
            if self.scheduler.is_idle:
                break
            self.round()
        assert self.scheduler.is_idle
        assert all(pool.free == pool.size for pool in self.scheduler.pools.all)
        errors = (ArithmeticError, OutOfMemoryError) if self.was_full else ArithmeticError
        for request, events in self.events.items():
            failed = bool(events) and isinstance(events[-1], errors)
            results = events[:-1] if failed else events
            if isinstance(request, Generation):
                found = [piece.token for piece in results]
            elif isinstance(request, Logits):
                found = results[0][:, 0].tolist() if results else []
            else:
                found = results[0] if results else []
            whole = len(found) if failed or request.cancelled else None
            assert found == self.expected[request][:whole]
        return self.scheduler.stats

    def fed(self, prompt, max_tokens=1, **options):
        """How many of a prompt's tokens are computed, when it runs alone."""
        before = self.scheduler.stats.prompt_tokens
        self.generate(prompt, max_tokens, **options)
        return self.finish().prompt_tokens - before


def random_world(chance):
    def sizes(choices):
        size = chance.choice(choices)
        allocated = chance.choice([size, min(size, 2), min(size, 7)])
        return {"size": size, "allocated": allocated, "host_size": chance.choice([0, 3, 40])}

    limits = StepLimits(
        sequences=chance.choice([1, 3, 8, 8, 8]),
        queue=chance.choice([0, 4, 99]),
        rows=chance.choice([16, 32, 64]),
        logit_rows=16,
        draws=chance.choice([8, 16]),
        cheap_rows=8,
    )
    windows = chance.choice([[None], [None], [None, 20], [5], [None, 16, 40], []])
    kv = [KvPool(window=window, **sizes([10, 12, 14, 18, 60])) for window in windows]
    is_recurrent = not kv or chance.random() < 0.5
    return World(kv, PagePool(**sizes([2, 4, 6, 12])) if is_recurrent else None, limits)


def random_request(world, chance):
    # The same page after different pages, and prompts that end at or next to a page's end.
    pages = [[token] * 16 for token in chance.choices([1, 2], k=chance.randint(0, 6))]
    prompt = [token for page in pages for token in page]
    prompt += chance.choices([1, 2, 3], k=chance.choice([0, 0, 1, 2, 15, 21]) or not pages)
    if world.ended and chance.random() < 0.35:  # The next turn of a chat.
        prompt = chance.choice(world.ended).tokens[:140] + [3] * chance.randint(0, 2)
    kind = chance.choice(["plain"] * 3 + ["guess"] * 3 + ["lookup", "score", "logits"])
    if kind == "score":
        rest = chance.choices([1, 2, 3], k=chance.randint(1, 30))
        world.add(Scoring(prompt, rest), states_of(prompt + rest)[len(prompt) - 1 : -1])
    elif kind == "logits":
        expected = [state % 1000 for state in states_of(prompt)]
        world.add(Logits(prompt, chance.choice([1, 5, 99]), 1), expected)
    else:
        oracle = Prediction(Oracle(chance.choice([0, 0.7, 0.9, 1]), chance))
        sources = {"plain": [], "guess": [oracle], "lookup": [Lookup(), oracle]}[kind]
        branches = chance.choices(range(len(prompt)), k=chance.randint(0, 2))
        world.generate(prompt, chance.randint(1, 90), sources, chance.random() < 0.25, branches)


def run_random_world(seed):
    """What it came to, as counts."""
    chance, seen = random.Random(seed), Counter()
    world = random_world(chance)
    actions = {"round": 75, "add": 20, "cancel": 3, "fails": 0.3, "is full": 1.5}
    for action in chance.choices([*actions], actions.values(), k=160):
        if action == "add":
            try:
                random_request(world, chance)
            except (QueueFullError, OutOfMemoryError) as error:
                seen[type(error).__name__] += 1
        elif action == "cancel" and world.events:
            chance.choice(list(world.events)).cancelled = True
        else:
            world.round(trouble=action)
    stats = world.finish()
    seen.update(vars(stats) | world.device.counts | {"was full": int(world.was_full)})
    if world.scheduler.pools.slots:
        seen["tokens from snapshots"] += stats.shared_tokens
    return seen


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 400), marks=pytest.mark.slow)], ids=str
)
def test_every_request_gets_what_it_would_alone_whatever_else_happens(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += run_random_world(seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    common = ["preemptions", "shared_tokens", "accepted_tokens", "steps_ahead", "cut back", "grown"]
    for event in (*common, "tokens from snapshots", "pages from the host"):
        assert seen[event] > 25, event
    assert seen["QueueFullError"] and seen["OutOfMemoryError"] and seen["was full"]


@pytest.mark.parametrize("seed", range(5))
def test_a_pool_gives_up_blank_pages_then_the_oldest_prefix_from_its_end(seed):
    chance, pool = random.Random(seed), PagePool(12)
    held, blank, named = [], set(range(12)), []
    for number in range(400):
        if held and (chance.random() < 0.5 or pool.free < 3):
            pages, full = held.pop(chance.randrange(len(held)))
            pool.release(pages)
            blank |= set(pages[full:])
            named += reversed(pages[:full])
            continue
        pages = []
        for _ in range(chance.randint(1, 3)):
            pages.append(pool.take())
            if blank:
                blank.remove(pages[-1])
            else:
                assert pages[-1] == named.pop(0)
        held.append((pages, chance.randint(0, len(pages))))
        for page in pages[: held[-1][1]]:
            pool.publish(page, b"%d %d" % (number, page), keep=True)
            assert pool.is_held(b"%d %d" % (number, page))


def distinct(count, length):
    return [[100 + number] * length for number in range(count)]


@pytest.mark.parametrize("max_tokens", [1, 100])
def test_64_short_prompts_take_at_most_8_passes(max_tokens):
    world = World([KvPool(1024)])
    for prompt in distinct(64, 45):
        world.generate(prompt, max_tokens)
    while world.scheduler.stats.prompt_tokens < 64 * 45:
        world.round()
    assert world.scheduler.stats.steps <= 8
    stats = world.finish()
    assert stats.steps_ahead == stats.steps - 1


def test_requests_with_no_limit_run_together_though_the_pool_holds_only_one_context():
    world = World([KvPool(64)])
    for prompt in distinct(8, 5):
        world.generate(prompt, 1019)
    world.round()
    assert len(world.unread[0].chunks) == 8
    world.finish()


def test_requests_start_in_order_and_the_youngest_makes_way():
    world = World([KvPool(8)])
    prompts = [p for p in distinct(60, 30) if len(answer_to(p, 60)) == 60][:2]
    first, second = (world.generate(prompt, 60) for prompt in prompts)
    large, small = world.generate([7] * 120, 1), world.generate([8], 1)
    assert world.finish().preemptions == 1
    assert world.ended == [first, second, large, small]


def test_a_long_prompt_takes_turns_with_a_short_one():
    world = World([KvPool(512)])
    long, short = world.generate([1] * 3500, 3), world.generate([2, 3], 3)
    world.finish()
    assert world.ended == [short, long]


@pytest.mark.parametrize("windows", [[None], [None, 20], [20]], ids=str)
def test_a_shared_prefix_is_computed_once_even_within_a_step(windows):
    world = World([KvPool(256, window) for window in windows])
    for ending in distinct(8, 3):
        world.generate([*range(50), *ending], 1)
    assert (world.finish().shared_tokens, world.scheduler.stats.steps) == (7 * 48, 1)
    world.add(Scoring(range(50), [1, 2]), states_of([*range(50), 1])[-2:])
    assert world.finish().shared_tokens == 8 * 48


def test_a_step_of_single_rows_does_not_share_the_page_that_it_fills():
    world = World([KvPool(8)])
    first = world.generate([1] * 15, 4, constrained=True)
    while len(first.tokens) < 16:
        world.round()
    world.generate([*first.tokens, 2], 1)
    world.finish()


def test_a_windowed_layer_stops_taking_pages():
    world = World([KvPool(6, window=32)], limits=replace(ROOMY, rows=32, sequences=1))
    world.generate([1] * 1000, 50)
    assert world.finish().preemptions == 0


def test_speculation_speeds_up_where_guesses_hold_and_backs_off_where_they_fail():
    prompt = next(p for p in distinct(999, 4) if len(answer_to(p, 200)) == 200)

    def run(odds):
        world = World([KvPool(64)])
        world.generate(prompt, 200, [Prediction(Oracle(odds, random.Random(0)))])
        return world.finish()

    right, wrong = run(1), run(0)
    assert (right.generated_tokens, wrong.generated_tokens) == (200, 200)
    assert right.steps <= 28 and right.accepted_tokens == right.guessed_tokens
    assert wrong.guessed_tokens <= 30 and wrong.steps_ahead >= 0.9 * wrong.steps


def snapshot_world(kind, size=512, host_size=0):
    """A window's pool is too small for a long prompt, and a recurrent layer has few slots."""
    whole = KvPool(size, host_size=host_size)
    if kind == "windowed":
        return World([whole, KvPool(56, window=40, host_size=host_size)])
    return World([whole], PagePool(8, host_size=host_size))


def without_end(first, length):
    """A prompt whose answer runs to this length."""
    prompts = ([*first, last] for last in range(10, 9999))
    return next(p for p in prompts if len(answer_to(p, length)) == length)


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
def test_a_later_prompt_goes_on_from_a_branch_point_or_from_the_end_of_the_reply(kind):
    world, system = snapshot_world(kind), [1] * 1003
    prompt = without_end([*system, *[2] * 2000], 150)
    assert world.fed(prompt, 150, branches=[len(system), len(prompt) - 20]) == len(prompt)
    assert world.fed([*prompt, *answer_to(prompt, 150), 3]) <= 64
    assert world.fed(prompt) <= 64
    assert world.fed([*prompt[:-20], 3]) <= 64
    assert world.fed([*system, 3]) <= 64


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
def test_where_two_prompts_have_parted_a_third_finds_a_snapshot(kind):
    world, shared = snapshot_world(kind), [1] * 700
    fed = [world.fed(shared + ending) for ending in distinct(3, 1000)]
    assert fed[2] <= 1000 + 16 < fed[1]


def test_recurrent_prompts_that_arrive_together_compute_their_system_prompt_once():
    world = snapshot_world("recurrent")
    for ending in distinct(5, 20):
        world.generate([1] * 800 + ending, 2, branches=[800])
    assert world.finish().prompt_tokens == 800 + 5 * 20


def test_a_preempted_recurrent_sequence_goes_on_from_a_snapshot():
    world = snapshot_world("recurrent", size=34)
    world.generate(without_end([1] * 15, 30), 30)
    world.generate(prompt := without_end([2] * 490, 40), 40)
    stats = world.finish()
    assert stats.preemptions == 1 and stats.prompt_tokens <= 16 + len(prompt) + 64


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
@pytest.mark.parametrize(("host_size", "is_kept"), [(0, False), (2000, True)])
def test_side_requests_push_a_conversation_to_the_host_and_no_further(kind, host_size, is_kept):
    world, conversation = snapshot_world(kind, 128, host_size), [1] * 1500
    world.fed(conversation)
    for side in distinct(12, 600):
        world.fed(side)
    assert (world.fed([*conversation, 2]) <= 64) == is_kept


def test_a_pool_grows_only_for_pages_that_are_worth_keeping():
    world = World([KvPool(4096, allocated=8), KvPool(4096, window=32, allocated=8)])
    world.fed([1] * 100)
    assert world.device.allocated == [8, 8]
    world.fed([2] * 8000)
    assert world.device.allocated == [512, 64]
