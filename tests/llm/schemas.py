"""Random JSON schemas, most of whose values are short."""


def random_schema(rng, depth=0):
    low = rng.randrange(-20, 20)
    leaves = [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": low, "maximum": low + rng.randrange(1, 500)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": rng.randrange(2, 9)},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 1.5},
        {"type": "string", "minLength": rng.randrange(3), "maxLength": rng.randrange(3, 9)},
        {"type": "string", "pattern": rng.choice(["^[a-f]{2}-[0-9]{1,3}$", "^(é|🦙)+!?$"])},
        {"type": "string", "format": "date"},
        {"enum": rng.sample(["a", 'b"c', "</tool_call>", "<|im_end|>", "日本", 1, 2.5, None], 3)},
        {"const": {"k": [1, "\n"]}},
    ]
    if depth == 3 or rng.random() < 0.25 * depth:
        return rng.choice(leaves)
    parts = [random_schema(rng, depth + 1) for _ in range(rng.randrange(1, 4))]
    names = rng.sample(["id", "name", "a b", "naïve", "x/y", "type"], len(parts))
    record = {
        "type": "object",
        "properties": dict(zip(names, parts, strict=True)),
        "required": names[: rng.randrange(len(names) + 1)],
        "additionalProperties": False,
    }
    items = {"type": "array", "items": parts[0], "minItems": rng.randrange(2), "maxItems": 3}
    row = {"type": "array", "prefixItems": parts, "items": False}
    return rng.choice([record, record, items, row, {"anyOf": parts}])
