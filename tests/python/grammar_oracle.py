"""Random grammars as trees, their GBNF, and a slow recogniser that keeps every possible stack.

A tree is ("class", ranges, negated), ("text", str), ("token", id, negated), ("rule", name),
("all", parts), ("any", parts) or ("repeat", part, least, most or None).
"""

import bisect
import functools

LAST_CODE = 0x10FFFF
CHARACTERS = 'aaabbbAZ  "\\<]-^\n0éß水€🙂'
EDGES = [0, 0x20, 0x7F, 0x80, 0x7FF, 0x800, 0xFFF, 0xD7FF, 0xE000, 0xFFFF, 0x10000, LAST_CODE]
WIDE_CLASSES = [
    ("class", (), True),
    ("class", ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)), True),
    ("class", ((0x3C, 0x3C),), True),
    ("class", ((0x61, 0x7A),), False),
    ("class", ((0x61, 0x7A), (0x41, 0x5A), (0x20, 0x20)), False),
]


def random_class(rng):
    if rng.random() < 0.4:
        return rng.choice(WIDE_CLASSES)
    codes = [*map(ord, CHARACTERS), *EDGES]
    pairs = [sorted(rng.choices(codes, k=2)) for _ in range(rng.randint(1, 3))]
    ranges = tuple((low, high if rng.random() < 0.5 else low) for low, high in pairs)
    return "class", ranges, rng.random() < 0.3 and all(low for low, _ in ranges)


def random_grammar(rng, tokens):
    """A rule calls later rules freely, and others only in an alternative that starts with text."""
    names = ["root", "rule-1", "Rule_2"][: rng.randint(1, 3)]

    def tree(depth, callable_names):
        kind = rng.random()
        if depth and kind < 0.5:
            parts = tuple(tree(depth - 1, callable_names) for _ in range(rng.randint(2, 3)))
            return rng.choice(["all", "any"]), parts
        if depth and kind < 0.85:
            least = rng.choice([0, 0, 1, 1, 2, 7])
            most = rng.choice([None, None, least, least + 1, least + 3, least + 9])
            return "repeat", tree(depth - 1, callable_names), least, most
        kind = rng.random()
        if kind < 0.3 and callable_names:
            return "rule", rng.choice(callable_names)
        if kind < 0.6:
            return random_class(rng)
        if kind < 0.68:
            return "token", rng.choice(tokens), rng.random() < 0.4
        return "text", "".join(rng.choices(CHARACTERS, k=rng.randint(0, 3)))

    rules = {}
    for index, name in enumerate(names):
        rules[name] = tree(rng.randint(1, 3), names[index + 1 :])
        if rng.random() < 0.5:
            recursive = "all", (("text", rng.choice("ab")), tree(1, names), ("rule", name))
            ending = "all", (recursive, tree(0, []))
            rules[name] = "any", (rules[name], rng.choice([recursive, ending]))
    return rules


def to_gbnf(rules, rng):
    def character(code):
        if chr(code).isprintable() and chr(code) not in '"\\]-^' and rng.random() < 0.6:
            return chr(code)
        forms = [("x", 2), ("u", 4), ("U", 8)]
        letter, digits = rng.choice([form for form in forms if code < 16 ** form[1]])
        return f"\\{letter}{code:0{digits}{rng.choice('xX')}}"

    def write(tree):
        match tree:
            case "class", (), True:
                return "."
            case "class", ranges, negated:
                spans = [character(a) + (f"-{character(b)}" if a < b else "") for a, b in ranges]
                return f"[{'^' * negated}{''.join(spans)}]"
            case "text", text:
                return f'"{"".join(character(ord(c)) for c in text)}"'
            case "token", id, negated:
                return f"{'!' * negated}<[{id}]>"
            case "rule", name:
                return name
            case "repeat", part, least, most:
                short = {
                    (0, None): "*",
                    (1, None): "+",
                    (0, 1): "?",
                    (least, least): f"{{{least}}}",
                }
                return write(part) + short.get((least, most), f"{{{least},{most or ''}}}")
            case kind, parts:
                space = rng.choice([" ", "\n\t", " # note\r\n"])
                return f"({(space + '|' * (kind == 'any')).join(map(write, parts))})"

    lines = [f"{name} ::= {write(tree)}" for name, tree in rules.items()]
    rng.shuffle(lines)
    return "\n".join(lines)


@functools.cache
def codes_starting_with(prefix):
    """A range, since UTF-8 keeps the order of code points. It may be empty."""

    def start_of(code):
        return chr(code).encode(errors="surrogatepass")[: len(prefix)]

    codes = range(LAST_CODE + 1)
    low = bisect.bisect_left(codes, prefix, key=start_of)
    end = bisect.bisect_right(codes, prefix, key=start_of)
    return range(low, min(end, 0xD800) if 0xD000 <= low < 0xE000 else end)


@functools.cache
def class_meets(ranges, negated, codes):
    """If a class has any of the codes, it has the first or one at the edge of a range."""
    edges = [codes.start, *(low for low, _ in ranges), *(high + 1 for _, high in ranges)]
    return any(c in codes and any(a <= c <= b for a, b in ranges) != negated for c in edges)


class Recogniser:
    """A state is a set of pairs: the trees still to match, and the bytes of an open character."""

    def __init__(self, rules):
        self.rules = rules
        self.expand = functools.cache(self.expand)
        self.by_head = functools.cache(self.by_head)
        self.shared = functools.cache(lambda state: state)  # equal states are then quick to compare
        self.read_byte = functools.cache(self.read_byte)
        self.start = self.expand((("rule", "root"),))

    def expand(self, stack):
        seen, pending, ready = set(), [stack], set()
        while pending:
            stack = pending.pop()
            if stack in seen:
                continue
            seen.add(stack)
            rest = stack[1:]
            match stack[0] if stack else None:
                case "text", text:
                    pending.append((*(("class", ((ord(c),) * 2,), False) for c in text), *rest))
                case "rule", name:
                    pending.append((self.rules[name], *rest))
                case "all", parts:
                    pending.append(parts + rest)
                case "any", parts:
                    pending += [(part, *rest) for part in parts]
                case "repeat", part, least, most:
                    if least == 0:
                        pending.append(rest)
                    if most != 0:
                        again = "repeat", part, max(least - 1, 0), most and most - 1
                        pending.append((part, again, *rest))
                case _:
                    ready.add((stack, b""))
            if len(seen) > 300:
                raise OverflowError
        return frozenset(ready)

    def by_head(self, state):
        """The stacks, grouped by their first tree (None at the end) and the bytes held."""
        if len(state) > 40:
            raise OverflowError
        groups = {}
        for stack, held in state:
            groups.setdefault((stack[0] if stack else (None,), held), []).append(stack)
        return [(head, held, stacks) for (head, held), stacks in groups.items()]

    def read_byte(self, state, byte):
        after = set()
        for head, held, stacks in self.by_head(state):
            held += bytes([byte])
            codes = codes_starting_with(held)
            if head[0] == "class" and class_meets(*head[1:], codes):
                for stack in stacks:
                    after |= self.expand(stack[1:]) if len(codes) == 1 else {(stack, held)}
        return self.shared(frozenset(after))

    def read_token(self, state, id, text, is_end):
        """`text` is None for a token that isn't text."""
        after = state if text else frozenset()
        for byte in text or b"":
            after = after and self.read_byte(after, byte)
        for head, held, stacks in self.by_head(state):
            if (head[0] is None and is_end) or (head[0] == "class" and text == b""):
                after |= {(stack, held) for stack in stacks}
            elif head[0] == "token" and (
                id != head[1] and not is_end if head[2] else id == head[1]
            ):
                after = after.union(*(self.expand(stack[1:]) for stack in stacks))
        return after
