"""The template language against jinja2, as transformers configures it, and its limits."""

import os
import random
import struct
import unicodedata

import pytest
from jinja_cases import EXPRESSIONS, FAULTS, REFUSALS, STATEMENTS, VARIABLES
from rendering import UNSUPPORTED, agrees, outcome, render_all
from transformers.utils.chat_template_utils import _compile_jinja_template

# Set these to search further.
SEED = int(os.environ.get("JINJA_SEED", "1"))
N_RANDOM = int(os.environ.get("JINJA_CASES", "600"))

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")


def jinja2_outcome(source, variables=VARIABLES):
    return outcome(lambda: _compile_jinja_template(source).render(**variables))


def render(sources, variables=VARIABLES):
    return render_all([{"source": source, "variables": variables} for source in sources])


def check(sources, variables=VARIABLES, may_refuse=False):
    """Compares with jinja2, and returns the share of templates that rendered."""
    replies = render(sources, variables)
    differences = []
    for source, reply in zip(sources, replies, strict=True):
        if may_refuse and reply.get("code") == UNSUPPORTED:
            continue
        expected = jinja2_outcome(source, variables)
        if not agrees(reply, expected):
            differences.append(f"{source!r}\n  jinja2: {expected!r}\n  ours:   {reply!r}")
    assert not differences, "\n".join(differences[:20])
    return sum("text" in reply for reply in replies) / len(replies)


def test_expressions():
    assert check(["{{ " + expression + " }}" for expression in EXPRESSIONS]) == 1


def test_statements():
    assert check(STATEMENTS) == 1


def test_faults_name_their_cause():
    sources = [source for source, _ in FAULTS]
    assert check(sources) == 0
    for (source, message), reply in zip(FAULTS, render(sources), strict=True):
        assert reply["error"].endswith(message), source


def test_missing_features_are_refused_by_name():
    replies = render(["\n" + source for source, _ in REFUSALS])
    for (source, feature), reply in zip(REFUSALS, replies, strict=True):
        assert isinstance(jinja2_outcome(source), str)
        assert reply == {"error": f"line 2: {feature} is not supported", "code": UNSUPPORTED}


def check_lines(source, items):
    """For one template over many items, which prints a line for each."""
    source = "{% for x in items %}" + source + "{{ '\\n' }}{% endfor %}"
    (reply,) = render([source], {"items": items})
    ours, theirs = reply["text"], jinja2_outcome(source, {"items": items})
    pairs = zip(ours.split("\n"), theirs.split("\n"), strict=True)
    assert [pair for pair in pairs if pair[0] != pair[1]] == []


def test_floats_print_as_in_python():
    rng = random.Random(SEED)
    floats = [x for (x,) in struct.iter_unpack("d", rng.randbytes(8 * 2000)) if x == x]
    floats += [round(rng.uniform(-1e3, 1e3), rng.randrange(8)) for _ in range(500)]
    floats += [2.0**exponent for exponent in range(-1074, 1024)]
    check_lines("{{ x }} {{ x | round(2) }} {{ '%.3g' % x }}", floats)


def test_unicode_case_and_classes():
    # Characters of Unicode 3.2, on which every version of Python and utf8proc agrees.
    codes = [*range(0x600), *range(0x1E00, 0x2200), *range(0x3000, 0x3100), *range(0xFB00, 0xFB20)]
    known = [chr(c) for c in codes if unicodedata.ucd_3_2_0.category(chr(c)) != "Cn"]
    check_lines(
        "{{ [x, x.upper(), x.lower(), x.title(), x.casefold(), x.swapcase(), x.isspace(),"
        " x.isalpha(), x.isalnum(), x.isdecimal(), x.splitlines(), x | tojson(true)] }}",
        known,
    )


# Each @ becomes an operand: of any type, or a string (s), a number (n) or a list (l).
ATOMS = {
    "s": [
        "text",
        "nul",
        "words[1]",
        "words[0]",
        "e",
        "comma",
        "spaced",
        "digits",
        "(text[:4]|safe)",
    ],
    "n": ["zero", "one", "two", "minus", "half", "yes", "numbers[3]", "big"],
    "l": ["words", "numbers", "people", "data.a", "data.f", "(one, comma)", "range(two)"],
    "o": ["nothing", "missing", "data", "data.e", "people[0]", "data.keys()"],
}
FORMS = {
    "s": "@s + @s; @ ~ @; @s * @n; @s[@n]; @s[@n:@n]; @s[::@n]; @|string; @|trim; @|tojson; @|e;"
    " @|upper; @|title; @|capitalize; @l|join(@s); @|replace(@s, @); @s.replace(@s, @s, @n);"
    " @s.strip(@s); @s.lstrip(); @s.title(); @s|indent(@n, @, @); @s.center(@n); @s.zfill(@n);"
    " @s.join(@l); @s|reverse; '%s|%4r' % (@, @); '%+05d' % @n; '{:>7}{}'.format(@, @); @|safe;"
    " @s|truncate(5, @, leeway=@n|int); @s.removesuffix(@s); @|tojson(indent=@n|int); '%6.2f' % @n",
    "n": "@n + @n; @n - @n; @n * @n; @n / @n; @n // @n; @n % @n; @n ** two; -@n; @|length; @|int;"
    " @|float; @n|abs; @n|round(@n); @l|sum; @s.find(@s, @n); @s.rfind(@s, @n, @n); @s.count(@s);"
    " @ == @; @ != @; @n < @n; @s >= @s; @l <= @l; @ in @; not @; @ is string; @ is iterable;"
    " @ is sequence; @ is mapping; @ is number; @n is odd; @s.startswith(@s, @n); @l.count(@);"
    " @s.endswith(@s); @ is defined; @ is lower; @|wordcount; @ is callable",
    "l": "[@, @]; (@, @); @l + @l; @l * @n; @l[@n:]; @l[@n:@n:@n]; @|list; @l|sort(not @);"
    " @s.split(); @s.split(@s, @n); @s.rsplit(@s, @n); @s.rsplit(none, @n);"
    " @s.splitlines(not @); @|select|list;"
    " @l|unique|list; @l|map('string')|list; @l|reject('eq', @)|list; @l|batch(two, @)|list;"
    " @s.rpartition(@s); range(@n, @n); @l|reverse|list; @o|dictsort; @o|items|list",
    "o": "{@s: @}; @ and @; @ or @; @ if @ else @; @ if @; @[@]; @.name; @|default(@, @); @|first;"
    " @|last; @l|max; @l|min; @o.get(@, @); @l[@n]",
}
OPERANDS = dict(
    VARIABLES, e="", comma=",", spaced=" a,<b>\n\nÉ, ", digits="-12", one=1, two=2, minus=-3,
    half=0.5, big=1234.5678, yes=True,
)  # fmt: skip


def random_expression(rng, kind, depth):
    if kind not in ATOMS or rng.random() < 0.05:
        kind = rng.choice(list(ATOMS))
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(ATOMS[kind])
    text, *rests = rng.choice(FORMS[kind].split("; ")).split("@")
    for rest in rests:
        wanted = rest[:1] if rest[:1] in ATOMS else ""
        text += random_expression(rng, wanted, depth - 1) + rest[len(wanted) :]
    return f"({text})"


def test_random_expressions():
    rng = random.Random(SEED)
    expressions = [random_expression(rng, "", rng.randint(1, 3)) for _ in range(N_RANDOM)]
    sources = ["{{ [" + expression + "] }}" for expression in expressions]
    assert check(sources, OPERANDS, may_refuse=True) > 0.5


def test_random_white_space():
    rng = random.Random(SEED)

    def tag(opening, inside, closing):
        right = ["", "", "-"] if opening == "{{" else ["", "", "-", "+"]
        space = "".join(rng.choices([" ", " ", "\t", "\n", "\r\n", "x"], k=rng.randrange(4)))
        left = rng.choice(["", "", "-", "+"])
        return f"{opening}{left} {inside} {rng.choice(right)}{closing}{space}"

    def piece():
        return rng.choice(
            [
                tag("{{", "1", "}}"),
                tag("{#", "c", "#}"),
                tag("{%", "if 1", "%}") + tag("{%", "endif", "%}"),
                tag("{%", "raw", "%}").replace("+%}", "%}") + tag("{%", "endraw", "%}"),
            ]
        )

    sources = [" " + piece() + piece() + piece() for _ in range(N_RANDOM // 3)]
    assert check(sources) == 1


def test_damaged_templates_get_an_answer():
    rng = random.Random(SEED)
    whole = STATEMENTS + ["{{ " + expression + " }}" for expression in EXPRESSIONS]
    sources = []
    for _ in range(3 * N_RANDOM):
        source, other = rng.choice(whole), rng.choice(whole)
        cut, start = rng.randint(0, len(source)), rng.randint(0, len(other))
        patch = other[start : start + rng.randrange(4)]
        sources.append(source[:cut] + patch + source[cut + rng.choice([0, 1, 2, 999]) :])
    replies = render(sources)
    assert all(("text" in reply) != ("error" in reply) for reply in replies)
    assert 0.05 < sum("text" in reply for reply in replies) / len(replies) < 0.95


def repeat(times, start, step, end=""):
    """Sets s.x to `start`, and then to `step` that many times."""
    return (
        f"{{% set s = namespace(x={start}) %}}{{% for i in range({times}) %}}"
        f"{{% set s.x = {step} %}}{{% endfor %}}{end}"
    )


NESTING, SIZE = "2000 levels of nesting", "256 MiB for a text or list"
LIMITS = [
    ("x" * (2**20 + 1), "1 MiB for a template"),
    ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", NESTING),
    ("{{ " + "[" * 9999 + "]" * 9999 + " }}", NESTING),
    ("{{ " + "-" * 9999 + "1 }}", NESTING),
    ("{{ " + "not " * 9999 + "1 }}", NESTING),
    ("{{ 1" + " + 1" * 9999 + " }}", NESTING),
    ("{{ " + "1 if 0 else " * 9999 + "1 }}", NESTING),
    ("{% if 1 %}" * 9999, NESTING),
    ("{% set " + "(" * 9999 + "a" + ")" * 9999 + " = 1 %}", NESTING),
    ("{% filter trim" + " | trim" * 9999 + " %}{% endfilter %}", NESTING),
    ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", NESTING),
    ("{% macro m(a=m()) %}{% endmacro %}{{ m() }}", NESTING),
    ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", NESTING),
    ("{% set s = namespace() %}{% set s.x = s %}{{ s }}", NESTING),
    (repeat(9999, "[]", "[s.x]", "{{ s.x | tojson }}"), NESTING),
    (repeat(9999, "[]", "[s.x]", "{{ s.x < [s.x] }}"), NESTING),
    (repeat(9999, "()", "(s.x,)", "{{ {s.x: 1} }}"), NESTING),
    (repeat(9999, "['a']", "[s.x]", "{{ s.x | map(*['map'] * 9999) | list }}"), NESTING),
    ("{{ range(100001) }}", "100000 items in a range"),
    ("{{ 'ab' * 10 ** 30 }}", SIZE),
    ("{{ [1] * 10 ** 9 }}", SIZE),
    ("{{ '%999999999999d' % 1 }}", SIZE),
    ("{{ 'a'.center(10 ** 9) }}", SIZE),
    ("{% set a = 'x' * 1000 * 1000 %}{% for i in range(300) %}{{ a }}{% endfor %}", SIZE),
    (repeat(99, "'x' * 1000", "s.x + s.x"), SIZE),
    ("{% set a = [0] * 100000 %}" + repeat(999, "0", "a + [1]"), "1024 MiB of memory"),
    ("{% set a = 'x' * 1000 * 1000 %}" + repeat(9999, "0", "'y' in a"), "500000000 steps"),
]


def test_limits():
    for (source, limit), reply in zip(LIMITS, render([s for s, _ in LIMITS]), strict=True):
        assert reply.get("error", "").endswith(f"past the limit of {limit}"), source[:100]


def test_large_work_stays_within_the_limits():
    """Copying what has grown so far at each turn would take hundreds of gigabytes."""
    chunk, ending = "'é' * 40 ~ i", "{{ s.x | length, s.x[-9:], s.x[:9] }}"
    n_turns = 50000
    pieces = ["é" * 40 + str(i) for i in range(n_turns)]
    expected = {
        repeat(n_turns, "''", f"s.x + {chunk}", ending): "".join(pieces),
        repeat(n_turns, "''", f"{chunk} ~ s.x", ending): "".join(reversed(pieces)),
        repeat(n_turns, "'a'", f"s.x ~ {chunk} if s.x[-1]", ending): "a" + "".join(pieces),
        repeat(n_turns, "[]", "s.x + [i]", ending): list(range(n_turns)),
    }
    for value, reply in zip(expected.values(), render(list(expected)), strict=True):
        assert reply == {"text": str((len(value), value[-9:], value[:9]))}
    chain = "{% if 0 %}" + "{% elif 0 %}" * 9999 + "{% else %}end{% endif %}"
    assert render([chain]) == [{"text": "end"}]
