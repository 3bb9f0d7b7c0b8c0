"""Grammars' masks against a brute-force recogniser, and grammars that are wrong or too costly."""

import json
import random
import subprocess

import pytest
from grammar_oracle import CHARACTERS, WIDE_CLASSES, Recogniser, random_grammar, to_gbnf
from paths import DRIVERS
from tokenizers import Tokenizer, decoders, models

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
HIDDEN = [byte for byte in range(256) if byte not in PRINTABLE]
BYTE_LEVEL = {b: chr(b) for b in PRINTABLE} | {b: chr(256 + i) for i, b in enumerate(HIDDEN)}
LONGEST = 40


class RefusedError(Exception):
    pass


def random_pieces(characters):
    rng = random.Random(0)
    return ["".join(rng.choices(characters, k=rng.randint(1, 4))) for _ in range(150)]


def byte_level():
    """Some tokens start or end within a character, and some are long."""
    rng = random.Random(1)
    whole = [piece.encode() for piece in random_pieces(CHARACTERS)]
    cut = [piece[rng.randint(0, 1) : rng.randint(2, 7)] for piece in whole]
    runs = [(unit * n)[:n].encode() for unit in ["a", "a 水"] for n in [2, 31, 32, 33, LONGEST]]
    faults = [b"\xed\xa0", b"\xe0\x80", b"a\xc0\x80", b"\xf4\x90", b"\xe6a"]
    pieces = [bytes([byte]) for byte in range(256)] + whole + cut + runs + faults
    spelled = {piece.decode("latin-1").translate(BYTE_LEVEL): piece for piece in pieces if piece}
    return spelled, decoders.ByteLevel()


def byte_fallback(*steps):
    """Tokens are so short that small counts are out of their reach, and some are spelled alike."""
    pieces = [" ", "  ", "  a", "a b", *random_pieces(CHARACTERS)]
    spelled = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
    spelled |= {p.replace(" ", "▁"): p.encode() for p in pieces if len(p.encode()) <= 4}
    return spelled, decoders.Sequence(list(steps))


VOCABULARIES = {
    "byte-level": byte_level,
    "sentencepiece": lambda: byte_fallback(
        decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    ),
    "metaspace": lambda: byte_fallback(decoders.Metaspace(), decoders.ByteFallback()),
}


class Driver:
    def __init__(self, kind, folder):
        spelled, decoder = VOCABULARIES[kind]()
        tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(spelled)}, []))
        tokenizer.decoder = decoder
        tokenizer.add_special_tokens(["<s>", "</s>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        self.special, self.end = len(spelled), len(spelled) + 1
        self.ids = {piece: id for id, piece in enumerate(spelled.values())}
        self.ends = [self.end, self.ids[b"~"]]
        self.texts = [*spelled.values(), None, None]
        self.texts[self.ids[b"~"]] = None
        self.first_texts = [
            tokenizer.decode([id]).encode()
            if kind != "byte-level" and b" " in (text or b"")
            else text
            for id, text in enumerate(self.texts)
        ]
        self.process = subprocess.Popen(
            DRIVERS / "masks", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.ask(load=str(folder), vocab_size=len(self.texts) + 37, ends=self.ends)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline())
        if isinstance(reply, dict):
            raise RefusedError(reply["error"])
        return reply

    def start(self, gbnf, matcher=0, rule="root", starts_text=False):
        text = gbnf.encode() if isinstance(gbnf, str) else gbnf
        self.ask(matcher=matcher, gbnf=text.hex(), start=rule, starts_text=starts_text)

    def allowed_after(self, ids, matcher=0):
        mask = int(self.ask(matcher=matcher, accept=ids), 16)
        return {id for id in range(mask.bit_length()) if mask >> id & 1}

    def spell(self, text):
        return [self.ids[bytes([byte])] for byte in text.encode()]

    def matches(self, gbnf, text):
        self.start(gbnf)
        try:
            return self.end in self.allowed_after(self.spell(text))
        except RefusedError as error:
            assert "doesn't allow" in str(error)
            return False

    def compare_walk(self, rules, rng, n_steps, choose):
        """Checks each whole mask on the way, and that a token outside it is refused."""
        starts_text = rng.random() < 0.5
        gbnf = to_gbnf(rules, rng)
        self.start(gbnf, starts_text=starts_text)
        oracle = Recogniser(rules)
        state, walk = oracle.start, []
        for _ in range(n_steps):
            texts = self.first_texts if starts_text and not walk else self.texts
            moves = [oracle.read_token(state, id, t, id in self.ends) for id, t in enumerate(texts)]
            expected = {id for id, after in enumerate(moves) if after}
            assert self.allowed_after(walk[-1:]) == expected, (gbnf, starts_text, walk)
            with pytest.raises(RefusedError, match="doesn't allow"):
                self.allowed_after([rng.choice(sorted({*range(-1, len(texts) + 40)} - expected))])
            if not expected - {*self.ends}:
                break
            walk.append(choose(sorted(expected - {*self.ends})))
            state = moves[walk[-1]]
        return len(walk)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with Driver("byte-level", tmp_path_factory.mktemp("tokenizer")) as running:
        yield running


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_masks_of_random_grammars(kind, tmp_path):
    rng, n_steps = random.Random(kind), 0
    with Driver(kind, tmp_path) as driver:
        tokens = [driver.special, driver.end, driver.ids[b"a"], driver.ids[b"b"]]
        while n_steps < 300:
            try:
                n_steps += driver.compare_walk(random_grammar(rng, tokens), rng, 14, rng.choice)
            except OverflowError:  # too ambiguous for the oracle
                continue


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("characters", WIDE_CLASSES[1:4])
def test_masks_on_the_way_to_each_bound_of_a_count(kind, characters, tmp_path):
    least, most = (LONGEST + 4, 2 * LONGEST + 8) if kind == "byte-level" else (9, 20)
    rules = {"root": ("all", (("repeat", characters, least, most), ("text", '"')))}
    with Driver(kind, tmp_path) as driver:
        letter = driver.ids[b"a"]
        assert driver.compare_walk(rules, random.Random(0), most + 1, lambda _: letter) > most


@pytest.mark.parametrize(
    "gbnf, matching, others",
    [
        ('root ::= | "a" |', ["", "a"], ["aa"]),
        ('root ::=\nother ::= "a"', [""], ["a"]),
        (
            '\ufeff# a\r\nroot ::= "a" |\r\n "b" c # d\r\n | "e"\r\nc ::= "\r\n"',
            ["b\n", "e"],
            ["b"],
        ),
        (r'root ::= "\t\r\n\\\"\[\]" [\]\\\-] "#"', ['\t\r\n\\"[]-#'], ['\t\r\n\\"[]a#']),
        ("root ::= [-a] [b-] [c^]", ["--^", "abc"], ["-cc"]),
        ('root ::= "ab"{ 2 , } "c"{,1} "d"{0}', ["abab", "abababc"], ["ab", "abb", "ababd"]),
        ('root ::= "a"{2}{3}?', ["", "a" * 6], ["a" * 4, "a" * 8]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        (r'root ::= "\x00\xe9"', ["\0é"], [""]),
        ('root ::= "a"{10000,10001}', ["a" * 10000, "a" * 10001], ["a" * 9999, "a" * 10002]),
        ('root ::= (("a"?){1000000000}){1000000000}', ["", "aaaa"], ["b"]),
        ('root ::= "(" root ")" |', ["(" * 9999 + ")" * 9999], ["(" * 9999 + ")" * 9998]),
        ('root ::= "a" root "b" | "a" root "c" |', ["a" * 500 + "bc" * 250], ["a" * 500 + "b"]),
        ('root ::= "a" root root | "a" root | "b"', ["a" * 60 + "b" * 61], ["a" * 60 + "b" * 62]),
        ("root ::= " + "(" * 256 + '"a"' + ")" * 256, ["a"], [""]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_language(driver, gbnf, matching, others):
    assert [text for text in matching + others if driver.matches(gbnf, text)] == matching


def test_long_chains_of_rules(driver):
    chain = "".join(f"r{i} ::= r{i + 1} | r{i + 1}\n" for i in range(50_000))
    assert driver.matches(f'root ::= r0\n{chain}r50000 ::= "a"', "a")


def test_tokens_by_spelling(driver):
    driver.start("root ::= !<s>* <s> [a] </s>")
    assert driver.allowed_after([]) == {*range(len(driver.texts))} - {*driver.ends}
    assert driver.allowed_after([driver.ids[b"\xff"], driver.special]) == {driver.ids[b"a"]}
    assert driver.allowed_after(driver.spell("a")) == {driver.end}


def test_cache_tells_grammars_apart_and_keeps_those_in_use(driver):
    gbnf = 'root ::= "0" "1"\nother ::= "2"'
    driver.start(gbnf, matcher=1)
    driver.start(gbnf, matcher=2, rule="other")
    for count in [*range(1, 300), 1]:
        assert driver.matches(f'root ::= "b"{{{count}}}', "b" * count)
    assert driver.allowed_after(driver.spell("0"), matcher=1) == {*driver.spell("1")}
    assert driver.allowed_after([], matcher=2) == {*driver.spell("2")}


# Every other byte is a class of its own, so that states are large and soon fill the automaton.
LARGE_STATES = "\nunused ::= [" + "".join(f"\\x{code:02x}" for code in range(0, 256, 2)) + "]"


def test_matchers_keep_their_places_when_the_automaton_is_replaced(driver):
    gbnf = f'root ::= "(" root ")" | "{{" root "}}" | "a"{{{LONGEST * 4000}}}' + LARGE_STATES
    for matcher, opening in enumerate(["({{", "{("]):
        driver.start(gbnf, matcher)
        driver.allowed_after(driver.spell(opening), matcher)
    for matcher, closing in enumerate(["}})", ")}"]):
        ids = [driver.ids[b"a" * LONGEST]] * 4000
        for bracket in driver.spell(closing):
            assert driver.allowed_after(ids, matcher) == {bracket}
            ids = [bracket]
        assert driver.allowed_after(ids, matcher) == {*driver.ends}


def test_threads_share_a_grammar(driver):
    gbnf = ("root ::= [a-z]{0,70001}" + LARGE_STATES).encode().hex()
    masks = driver.ask(race=[driver.ids[b"a" * LONGEST]] * 1750, gbnf=gbnf, start="root")
    letters = [id for text, id in driver.ids.items() if len(text) == 1 and text.islower()]
    assert [int(mask, 16) for mask in masks] == [sum(1 << id for id in letters + driver.ends)] * 4


@pytest.mark.parametrize(
    "gbnf, message",
    [
        ("", "the start rule 'root' is not defined"),
        ('main ::= "a"', "the start rule 'root' is not defined"),
        ('root ::= "a"\n\n  missing', "line 3: the rule 'missing' is not defined"),
        (
            'root ::= b\nb ::= "x"? c\nc ::= b "y" | d\nd ::= "z"',
            "the rule '[bc]' is left-recursive",
        ),
        ("root ::= b\r\nb ::= b{2,3} | [a]", "line 2: the rule 'b' is left-recursive"),
        ('root ::= b\nb ::= "x" b', "line 2: the rule 'b' can match nothing"),
        ('root ::= "a\n\n', 'line 1: the closing " is missing'),
        ("root ::= [a-", "the closing ] is missing"),
        ('root ::= ("a"\nb ::= "c"', r"line 2: expected \) at 'b ::="),
        ('root ::= "a")', "expected a rule's name at '\\)'"),
        ('root = "a"', "expected ::= at '= "),
        ("root ::= *", "expected a literal"),
        ('root ::= "a"\0', "expected a literal"),
        (r'root ::= "\d"', r"expected a known escape at '\\d"),
        ('root ::= "\\', "expected a known escape"),
        (r'root ::= "\u12"', "4 hexadecimal digits"),
        (r'root ::= "\UFFFFFFFF"', "beyond Unicode"),
        (r'root ::= "\ud800"', "surrogate"),
        (r"root ::= [\ud800-\udfff]", "no characters"),
        (r"root ::= [^\x00-\U0010ffff]", "no characters"),
        ("root ::= []", "no characters"),
        ("root ::= [z-a]", "runs backwards"),
        ('root ::= "a"{3,2}', "run backwards"),
        ('root ::= "a"{x}', "expected a number"),
        ('root ::= "a"{99999999999999999999}', "above 1000000000"),
        ("root ::= <think>", "no token <think>"),
        ("root ::= !<[99999]>", r"no token <\[99999\]>"),
        ("root ::= <s", "expected >"),
        (b'\nroot ::= "\xff"', "line 2: the text is not valid UTF-8"),
        ("root ::= " + "(" * 100_000, "nested more than 256 deep"),
        ('root ::= "' + "a" * 2_000_000 + '"', "more than 2000000 nodes"),
        ("#" * (4 << 20) + "\n", "the limit is 4194304"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_grammars(driver, gbnf, message):
    with pytest.raises(RefusedError, match=message):
        driver.start(gbnf)


def test_damaged_grammars_are_refused_or_work(driver):
    rng, n_refused = random.Random(0), 0
    for _ in range(500):
        text = to_gbnf(random_grammar(rng, [driver.special]), rng)
        at = rng.randrange(len(text))
        try:
            driver.start(
                text[:at] + rng.choice('"[]()\\{}<>!|*-,') + text[at + rng.choice([1, 99]) :]
            )
        except RefusedError as error:
            n_refused += 1
            assert str(error).startswith(("line ", "the start rule"))
        else:
            assert driver.allowed_after([])
    assert 100 < n_refused < 500


@pytest.mark.parametrize(
    "gbnf",
    [
        'root ::= "a" root root | "a" root "b" root | "a" |',
        "root ::= ((([a]{0,999}){0,999}){0,999}){0,999}",
    ],
)
def test_a_grammar_that_costs_too_much_fails_alone(driver, gbnf):
    with pytest.raises(RefusedError, match="than the limit"):
        driver.start(gbnf)
        driver.ask(matcher=0, follow=driver.spell("a" * 20_000))
    assert driver.matches('root ::= "ab"+', "abab")
