"""The scheduler and the page pools, with no device and no model."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.llm.engine.make_believe import Device, Reader, answer_to, states_of
from trueno.core.errors import OutOfMemoryError, QueueFullError
from trueno.llm.engine.pages import PagePool
from trueno.llm.engine.requests import Generation, Logits, Scoring
from trueno.llm.engine.sampling import Sampling
from trueno.llm.engine.scheduler import Bounds, Scheduler

ROOMY = Bounds(sequences=64, queue=1024, rows=512, logit_rows=512, picks=64, cheap_rows=64)


class Oracle:
    """Guesses right with the given odds."""

    def __init__(self, odds, chance):
        self.odds, self.chance = odds, chance

    def guess(self, asks):
        answers = (answer_to(ask.tokens, ask.wanted) for ask in asks)
        return [[t if self.chance.random() < self.odds else 9 for t in a] for a in answers]


class World:
    """Drives a scheduler as the engine does, and checks it after every round."""

    def __init__(self, pools, bounds=ROOMY):
        self.scheduler = Scheduler(pools, bounds)
        self.device = Device(self.scheduler)
        self.events, self.expected, self.ended, self.unread = {}, {}, [], None

    def add(self, request, expected):
        self.scheduler.add(request)
        self.events[request], self.expected[request] = [], expected

        def deliver(event):
            self.events[request].append(event.value)
            self.ended += [request] * event.is_last

        request.deliver = deliver
        return request

    def generate(self, prompt, max_tokens, speculate=None, constrained=False):
        request = Generation(prompt, max_tokens, Sampling(), Reader(constrained), speculate)
        return self.add(request, answer_to(prompt, max_tokens))

    def round(self, fails=False):
        for request in self.scheduler.running:
            if ask := request.ask(7):
                (request.guesses,) = request.guesser.guess([ask])
        step = self.scheduler.plan()
        last, self.unread = self.unread, None
        assert step or last or self.scheduler.is_idle, "it is stuck"
        self.check_pages()
        try:
            self.unread = step and (step, self.device.run(step, fails))
        except ArithmeticError as error:
            self.scheduler.abandon(step, error)
        if last:
            for run in last[0].runs:
                if not run.request.is_over:
                    run.request.accept(run, last[1])
            self.scheduler.complete(last[0])

    def check_pages(self):
        scheduler = self.scheduler
        assert len(scheduler.running) <= scheduler.bounds.sequences
        for number, pool in enumerate(scheduler.pools):
            tables = [request.tables[number] for request in scheduler.running]
            held = {page for t in tables for page in t.pages[t.first : t.end].tolist()}
            assert len(held) + pool.free == pool.size
            if pool.window:
                most = (pool.window + scheduler.bounds.rows) // 16 + 2
                assert all(table.end - table.first <= most for table in tables)

    def finish(self):
        for _ in range(5000):
            if self.scheduler.is_idle:
                break
            self.round()
        stats = self.scheduler.stats
        assert self.scheduler.is_idle and stats.free_pages == stats.pages
        for request, events in self.events.items():
            failed = events and isinstance(events[-1], ArithmeticError) and events.pop()
            if isinstance(request, Generation):
                found = [piece.token for piece in events]
            elif isinstance(request, Logits):
                found = events[0][:, 0].tolist() if events else []
            else:
                found = events[0] if events else []
            whole = len(found) if failed or request.cancelled else None
            assert found == self.expected[request][:whole]
        return stats


def random_world(chance):
    sequences = chance.choice([1, 3, 8, 8])
    rows = chance.choice([8, 32, 64])
    bounds = Bounds(sequences, chance.choice([0, 4, 99]), rows, 8, chance.choice([8, 16]), 8)
    windows = chance.choice([[None], [None], [None, 20], [5], [None, 16, 40], []])
    pools = [PagePool(chance.choice([7, 10, 13, 18, 60]), window) for window in windows]
    return World(pools, replace(bounds, is_recurrent=not pools or chance.random() < 0.15))


def random_request(world, chance):
    # The same page after different pages, and prompts that end at or next to a page's end.
    pages = [[token] * 16 for token in chance.choices([1, 2], k=chance.randint(0, 4))]
    prompt = [token for page in pages for token in page]
    prompt += chance.choices([1, 2, 3], k=chance.choice([0, 0, 1, 2, 15, 21]) or not pages)
    if world.ended and chance.random() < 0.2:  # The next turn of a chat.
        prompt = chance.choice(world.ended).tokens[:100] + [3] * chance.randint(0, 2)
    kind = chance.choice(["plain"] * 3 + ["guess", "guess", "lookup", "masked", "score", "logits"])
    if kind == "score":
        rest = chance.choices([1, 2, 3], k=chance.randint(1, 30))
        world.add(Scoring(prompt, rest), states_of(prompt + rest)[len(prompt) - 1 : -1])
    elif kind == "logits":
        expected = [state % 1000 for state in states_of(prompt)]
        world.add(Logits(prompt, chance.choice([1, 5, 99]), 1), expected)
    else:
        guesser = {"guess": Oracle(chance.choice([0, 0.7, 1]), chance), "lookup": "lookup"}
        world.generate(prompt, chance.randint(1, 90), guesser.get(kind), kind == "masked")


def test_every_request_gets_what_it_would_alone_whatever_else_happens():
    seen = Counter()
    for seed in range(120):
        chance = random.Random(seed)
        world = random_world(chance)
        try:
            for _ in range(120):
                action = chance.choices(["round", "add", "cancel", "fail"], [60, 25, 3, 0.5])[0]
                if action == "add":
                    try:
                        random_request(world, chance)
                    except (QueueFullError, OutOfMemoryError) as error:
                        seen[type(error).__name__] += 1
                elif action == "cancel" and world.events:
                    chance.choice(list(world.events)).cancelled = True
                else:
                    world.round(fails=action == "fail")
            seen.update(vars(world.finish()))
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
    for event in ("preemptions", "shared_tokens", "accepted_tokens", "steps_ahead"):
        assert seen[event] > 50, event
    assert seen["QueueFullError"] and seen["OutOfMemoryError"]


@pytest.mark.parametrize("seed", range(5))
def test_a_pool_gives_up_nameless_pages_then_the_oldest_prefix_from_its_end(seed):
    chance, pool = random.Random(seed), PagePool(12)
    held, nameless, named = [], set(range(12)), []
    for number in range(400):
        if held and (chance.random() < 0.5 or pool.free < 3):
            pages, full = held.pop(chance.randrange(len(held)))
            pool.release(pages)
            nameless |= set(pages[full:])
            named += reversed(pages[:full])
            continue
        pages = []
        for _ in range(chance.randint(1, 3)):
            pages.append(pool.take())
            if nameless:
                nameless.remove(pages[-1])
            else:
                assert pages[-1] == named.pop(0)
        held.append((pages, chance.randint(0, len(pages))))
        for page in pages[: held[-1][1]]:
            pool.publish(page, b"%d %d" % (number, page))
            assert pool.find(b"%d %d" % (number, page)) == page


def distinct(count, length):
    return [[100 + number] * length for number in range(count)]


@pytest.mark.parametrize("max_tokens", [1, 100])
def test_64_short_prompts_take_at_most_8_passes(max_tokens):
    world = World([PagePool(1024)])
    requests = [world.generate(prompt, max_tokens) for prompt in distinct(64, 45)]
    while any(request.stored < 45 and not request.is_over for request in requests):
        world.round()
    assert world.scheduler.stats.steps <= 8
    stats = world.finish()
    assert stats.steps_ahead == stats.steps - 1


def test_requests_with_no_limit_run_together_though_the_pool_holds_only_one_context():
    world = World([PagePool(64)])
    for prompt in distinct(8, 5):
        world.generate(prompt, 1019)
    world.round()
    assert len(world.unread[0].runs) == 8
    world.finish()


def test_requests_start_in_order_and_the_youngest_makes_way():
    world = World([PagePool(8)])
    prompts = [p for p in distinct(60, 30) if len(answer_to(p, 60)) == 60][:2]
    first, second = (world.generate(prompt, 60) for prompt in prompts)
    large, small = world.generate([7] * 120, 1), world.generate([8], 1)
    assert world.finish().preemptions == 1
    assert world.ended == [first, second, large, small]


def test_a_long_prompt_takes_turns_with_a_short_one():
    world = World([PagePool(512)])
    long, short = world.generate([1] * 3500, 3), world.generate([2, 3], 3)
    world.finish()
    assert world.ended == [short, long]


@pytest.mark.parametrize("windows", [[None], [None, 20], [20]], ids=str)
def test_a_shared_prefix_is_computed_once_even_within_a_step(windows):
    world = World([PagePool(256, window) for window in windows])
    for ending in distinct(8, 3):
        world.generate([*range(50), *ending], 1)
    assert (world.finish().shared_tokens, world.scheduler.stats.steps) == (7 * 48, 1)
    world.add(Scoring(range(50), [1, 2]), states_of([*range(50), 1])[-2:])
    assert world.finish().shared_tokens == 8 * 48


def test_a_step_of_single_rows_does_not_share_the_page_that_it_fills():
    world = World([PagePool(8)])
    first = world.generate([1] * 15, 4, constrained=True)
    while len(first.tokens) < 16:
        world.round()
    world.generate([*first.tokens, 2], 1)
    world.finish()


def test_a_windowed_layer_stops_taking_pages():
    world = World([PagePool(6, window=32)], replace(ROOMY, rows=32, sequences=1))
    world.generate([1] * 1000, 50)
    assert world.finish().preemptions == 0


def test_speculation_speeds_up_where_guesses_hold_and_backs_off_where_they_fail():
    prompt = next(p for p in distinct(999, 4) if len(answer_to(p, 200)) == 200)

    def run(odds):
        world = World([PagePool(64)])
        world.generate(prompt, 200, Oracle(odds, random.Random(0)))
        return world.finish()

    right, wrong = run(1), run(0)
    assert (right.generated_tokens, wrong.generated_tokens) == (200, 200)
    assert right.steps <= 28 and right.accepted_tokens == right.guessed_tokens
    assert wrong.guessed_tokens <= 30 and wrong.steps_ahead >= 0.9 * wrong.steps
