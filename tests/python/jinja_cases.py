"""Templates for test_jinja.py. Their expected output comes from jinja2."""
# ruff: noqa: E501  (a case is one line)

VARIABLES = {
    "text": "  Hello, wörld! 你好 🙂\n",
    "words": ["pear", "Apple", "fig", "apple"],
    "numbers": [3, -1, 2, 10, 2],
    "people": [
        {"name": "b", "age": 30, "tags": ["x"], "home": {"city": "Oslo"}},
        {"name": "A", "age": 4, "tags": [], "home": {"city": "oslo"}},
        {"name": "c", "age": 30, "home": {"city": "Lima"}},
    ],
    "data": {"b": 1, "a": [1.5, None, True], "C": {"é\n": "<'\"\\\x01\x7f🙂>"}, "e": {}, "f": []},
    "schema": {"items": 1, "pop": 2, "type": "array", "maximum": 2**64 - 1, "minimum": -(2**63)},
    "tree": [{"n": 1, "kids": [{"n": 2, "kids": [{"n": 3}]}, {"n": 4}]}, {"n": 5}],
    "wide": {f"key{i}": i for i in range(40)},
    "nothing": None,
    "zero": 0,
    "nul": "a\0b",
}

# One a line.
EXPRESSIONS = r"""
1, 1_000, 0x1F, 0b11, 0o17, 1.5, 1e3, 2.5E-3, 1_0.0_1, true, False, none, None
'a' "b" 'c', "it's", 'say "x"', 'both \' "', '\n\t\\\x41\u00e9\U0001F642\101\0\a\q\é'
[], [1,], (), (1,), (1, 2), {}, {'a': 1, 'b': [2], 'a': 3,}, {1: 2, 1.0: 3, (1, 2): none}
{'a': {'b': {'c': 1}}}
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, 7 % -3, -7.5 % 2, 7.5 // -2, 2 ** 3 ** 2, 2 ** -1, 10 ** 30
-numbers[0] ** 2, - -1, +true, true + true, -numbers[1] | abs, 1 ~ 2 * 3 ~ none ~ missing
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0 == true, 'a' < 'é', [1, 2] < [1, 3], (1,) == [1], 2**53+1 > 2.0**53
0 or '' or 'x', 1 and [] and 2, not 1 == 2, not missing, 1 if zero else 2 if zero else 3
[1 if zero], 'a' ~ ('b' if zero), missing == absent, missing != none, [missing]
'ell' in text, 2 in numbers, 'b' in data, 'z' not in data, 1 in missing, '' in ''
'ab' * 2, 2 * [1], (1,) * 0, 'a' * -1, [1] + [2], (1,) + (2,)
text[2], text[-2], text[99], text[9:-3], text[::-1], text[::3], text[-3:2:-2], text[5:2], nul[1:]
numbers[-1], numbers.0, numbers[1:], numbers[:-1], numbers[::-2], numbers[9:], numbers[true]
tree.0.kids.0.n, people[0]['home'].city, people[2].tags, nothing.x, nothing[0], {(1, 2): 3}[1, 2]
schema['items'], schema.items is callable, schema.pop is defined, schema['pop'], schema.type
schema.maximum, schema.minimum, schema.maximum + 1, wide.key0, wide['key39'], wide.key40
range(3), range(1, 9, 2) | list, range(5, 0, -2) | list, range(9)[2:7:2], range(4)[-1], 2 in range(3)
data, data.keys(), data.values(), data.items(), nul, ['\xa0\xad\u2028\u200d']
data.get('b'), data.get('z'), data.get('z', 5), data.copy() == data, data.keys() | length
dict(a=1), dict(data, b=2), dict([(1, 2)]), dict(**{'x': 1}), namespace(a=1), range(*[1, 3])
numbers.count(2), numbers.index(2), numbers.index(2, 3), (1, 2).index(2), numbers.copy()
0.1 + 0.2, 1e16, 1e15, 1e-4, 1e-5, 123456789.125, -0.0, 5e-324, 2.0 ** -44, 1e22, 1e23, 1 / 3
data | tojson, data | tojson(indent=2), data | tojson(true), data | tojson(indent='\t'), nul | tojson
data | tojson(separators=(',', ':'), sort_keys=true), data | tojson(indent=0), schema | tojson
{'z': "x < y & 'é' a/b", 'a': [1, 2]} | tojson, data | tojson(ensure_ascii=False)
{1: 2, none: 3, true: 4, 1.5: (5,)} | tojson, ('nan' | float, '-inf' | float) | tojson
text | trim, text | trim(' H\n'), text | upper, text | length, nothing | trim, missing | length
"they're o-k (yes) ßx" | title, "they're o-k".title(), 'ÉCOLE x' | capitalize, 'aB'.swapcase()
'ΟΔΟΣ Σ ΑΣ.'.lower(), 'straße ﬁn'.upper(), 'İ'.lower(), 'ǆ'.title(), 'Straße'.casefold()
missing | default('x'), '' | d('x'), '' | d('x', true), nothing | default(1), missing | default
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\r\nb' | indent('> ', first=true), '' | indent
'x' | center(4), 'ab'.center(5, '·'), 'é'.ljust(3, '.'), 'é'.rjust(3), '-5'.zfill(4), 'a' | center
'one two three four' | truncate(9), 'one two three four' | truncate(9, true, '…', 0), text | wordcount
'12' | int, ' -1_0 ' | int, '1.9' | int, 'x' | int(7), 'ff' | int(base=16), '0x1f' | int(0, 0)
-2.9 | int, nothing | int, '1e3' | float, 'x' | float, '0x10' | float, 3 | float, true | int
2.5 | round, 3.5 | round, 2.675 | round(2), 7 | round, 1250 | round(-2), 2.11 | round(1, 'ceil')
text | replace('l', 'L'), 'aaa' | replace('a', 1, 2), 'éa'.replace('', '-'), 'aa'.replace('a', '', 0)
'<a href="x">&\'' | e, '<' | e | e, '<' | e | forceescape, ('<' | safe) is escaped, ['<' | safe]
'<' + '>' | safe, '<' | safe + '>', '<' ~ '>' | safe, ('<%s' | safe) % '>', ' <' | safe | trim + '&'
('<' | safe).join(['>', '&' | safe]), ('{}{}' | safe).format('<', '>' | safe), '<' | safe | string + '<'
words | sort, words | sort(true), words | sort(case_sensitive=true), words | unique | list
people | sort(attribute='age,name') | map(attribute='name') | list, data | dictsort
{'a': 2, 'b': 1} | dictsort(by='value'), wide | dictsort(reverse=true) | first
words | min, words | max, people | max(attribute='age'), [] | min, numbers | sum
people | sum('age', 1), [[1], [2]] | sum(start=[]), people | join('/', attribute='home.city')
people | groupby('home.city'), people | groupby('age') | map(attribute='grouper') | list
(people | groupby('tags.0', default='none'))[0].list, people | map(attribute='tags', default=1) | list
words | map('upper') | join, words | map('replace', 'p', '_') | list, nothing | map('upper') | list
numbers | select('odd') | list, numbers | reject('>', 2) | list, [0, 1, ''] | select | list
people | selectattr('tags') | list, people | rejectattr('name', 'in', 'bc') | list
numbers | batch(2) | list, numbers | batch(2, 0) | list, numbers | slice(3, 'x') | list
numbers | first, numbers | last, [] | first, text | last, data | first, 'é🙂' | list, missing | list
numbers | reverse | list, text | reverse, data | items | list, missing | items | list, data | attr('b')
'yes' if [] | select else 'no', (numbers | select) is sequence, numbers | select | reverse
text.split(), text.split(None, 1), text.rsplit(None, 1), 'a,,b'.split(','), 'a,b,c'.rsplit(',', 1)
''.split(), ''.split(','), 'a b'.split(maxsplit=0), 'a\r\nb\x0bc\n'.splitlines(), 'a\nb'.splitlines(true)
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('='), 'a='.partition('=' | safe)
text.find('好'), text.rfind('l'), text.find('l', 6), text.find('z'), text.index('ö'), text.count('l')
'ab'.startswith(('x', 'a')), 'ab'.endswith('a', 0, 1), 'ab'.startswith('', 3), 'éa'.count('')
'ab'.removeprefix('a'), 'ab'.removesuffix('a'), '\u3000a\x1f'.strip(), '你a好'.rstrip('好a'), '-'.join('ab')
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace(), 'Ab C'.istitle(), 'é'.isascii()
'%s %r %5d|%-5d|%05d %+.2f %e %g %x %#o %c %% %.2s' % ('é', 'é', 1, 2, -3, 1.005, 1e4, 1e-5, 255, 8, 233, 'éab')
'%(b)s %(a)s' % data, '%s' % numbers, '%*d' % (4, 2), '%d' % 2.9, '%s-%s' | format(1, 2), '%(a)s' | format(a=1)
'{} {} {{}}'.format(1, 'a'), '{1}{0}{x!r}'.format(1, 2, x='é'), '{0.home[city]} {1[0]}'.format(people[0], words)
'{:>5}|{:·^6}|{:<4}|{:05d}|{:+,}|{:#x}|{:_b}|{:{}}|'.format('é', 'ab', 1, -2, 1234567, 255, 37, 1, 3)
'{:.2f} {:8.3e} {:.1%} {:,.2f} {:.3} {:.3} {:.3} {:6} {:G}'.format(1, 1234.5, 0.256, 1e6, 1.0, 120.0, 12.34, 0.5, 1e-9)
4 is divisibleby 2, 3 is not even, 1 is in numbers, 1 is eq(1), none is sameas none, 0 is sameas false
'a' is lower, 'A1' is upper, 'trim' is filter, 'x' is test, 1 is true, true is number, true is integer
strftime_now('%Y %% %z%Z.') | length, strftime_now('%f') | length, strftime_now('')
""".strip().splitlines()

STATEMENTS = [
    # White space.
    "a\n",
    "a\n\n",
    "",
    "{",
    "a {b} }} %} #}",
    "a\r\n  {% if 1 %}\r\nb\rc{{ 'x\r\ny' }}\r\n{% endif %}\r\n",
    "  {% if 1 %}\n  a\n  {% endif %}\n  {{ 1 }}\n  {# c #}\nb {% if 1 %} {% endif %}\n\nc",
    "a \n {%- if 1 -%} \n b \u3000{{- 1 -}}\x1c c {#- x -#} d {%+ endif +%}\ne\n {#+ x +#}\nf",
    "{% if 1 %}\n  {% if 1 %}  {% endif %}{{ 1 -}}\n  {% endif %}\n\t\u00a0{% set x = 1 %}|{{+ 1 }}",
    "a\n {% raw %}\n{{ x }} {% if %}\n {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{# {{ ' #}{{ '}}' }}{{ '{%' }}{#-#} x{##}\ny{{ 'a\\\nb' }}",
    # Conditions and loops.
    "{% if 0 %}a{% elif '' %}b{% elif 1: %}c{% else %}d{% endif %}",
    "{% if 0 %}a{% else %}{% if 0 %}b{% endif %}c{% endif %}",
    "{% for x in 'aé' %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem, loop.depth, loop.depth0 }}{% endfor %}",
    "{% for x in numbers if x > 0 %}{{ x, loop.length, loop.last, loop.nextitem }}{% endfor %}",
    "{% for x in [1, 1, 2] %}{{ loop.cycle('a', 'b'), loop.changed(x) }}{% endfor %}",
    "{% for k, v in data.items() %}{{ k }}={{ v }};{% endfor %}{% for k in data %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% for x in 1, 2 %}{{ x }}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in [1] %}c{% else %}d{% endfor %}",
    "{% for x in [1] %}{% break %}{% else %}else{% endfor %}",
    "{% for x in numbers %}{% if x < 0 %}{% continue %}{% elif x > 5 %}{% break %}{% endif %}"
    "{% for y in [1, 2] %}{{ x * y }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for x in [1, 2] %}{% set y %}a{% continue %}{% endset %}b{% endfor %}c",
    "{% for x in [1, 2] %}{% for y in [1, 2] if y == loop.index %}{{ y }}{% endfor %}{% endfor %}",
    "{% set s = namespace(on=1) %}{% for x in numbers if s.on %}{{ x }}{% set s.on = x > 0 %}"
    "{% endfor %}",
    "{% for t in tree recursive %}({{ t.n }}@{{ loop.depth }}{{ loop(t.kids) }}){% endfor %}",
    "{% set g = numbers | select %}{{ g | first, 2 in g, g | list, g | list }}",
    # Variables.
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x, i }}",
    "{% if 1 %}{% set x = 1 %}{% endif %}{{ x }}{% set zero = zero + 1 %}{{ zero }}",
    "{% set a, b = 1, 2 %}{% set a, b = b, a %}{% set c = a, %}{% set é_1 = 3 %}{{ a, b, c, é_1 }}",
    "{% set s = namespace({'a': 1}, b=2) %}{% set t = s %}{% set t.a, t.c = 5, 6 %}{{ s, s['b'] }}",
    "{% set x | trim | upper %} a{% set y = 1 %}{{ y }} {% endset %}{{ x, y }}",
    "{% filter upper | replace('A', 'b') %}a{{ 'c' }}{% endfilter %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% set c = 1 %}{% endwith %}{{ a, b, c }}",
    "{% for x in [1] %}{% generation %}{{ x, loop.last }}{% set y = 1 %}{% endgeneration %}{{ y }}"
    "{% endfor %}",
    "{% set j = joiner('|') %}{% set c = cycler(1, 2) %}{% for x in 'abc' %}{{ j() }}{{ c.next() }}"
    "{% endfor %}{{ c.current }}{{ c.reset() }}{{ c.current }}",
    # Values that grow in place must leave their earlier selves alone.
    "{% set a = 'é' * 200 + 'x' %}{% set b = a + '1' %}{% set c = a + '2' %}{% set d = '3' + b %}"
    "{% set e = '4' + b %}{{ a, b, c, d, e, e | length, e[-2], (b[:-1] + '5')[199:], b }}",
    "{% set a = [0] * 9 + [1] %}{% set b = a + [2] %}{% set c = a + [3] %}{{ a, b, [4] + b, c, b }}",
    # Macros.
    "{% macro m(a, b=a ~ 'x', c=3) %}{{ a, b, c }}{% endmacro %}{{ m(1), m(1, c=2), m(b=0), m.name }}",
    "{% macro m(a) %}{{ varargs, kwargs }}{% endmacro %}{{ m(1, 2, 3, 4, 5, x=6), m(a=1) }}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(100) | length }}",
    "{% macro m() %}{{ x, y }}{% set z = 1 %}{% endmacro %}{% set x = 1 %}"
    "{% for y in [1] %}{{ m() }}{% endfor %}{{ z }}",
    "{% macro a() %}{{ b() }}{% endmacro %}{% macro b(zero) %}[{{ zero }}]{% endmacro %}{{ a() }}",
    "{% macro m(x) %}<{{ caller(x, 2) }}>{% endmacro %}"
    "{% for i in [7, 8] %}{% call(a, b) m(i) %}{{ a + b + loop.index }}{% endcall %}{% endfor %}",
    "{% macro m() %}{{ caller() if caller else 'alone' }}{% endmacro %}{{ m() }}"
    "{% call m() %}x{% endcall %}",
    "{% if zero %}{{ text | from_json }}{{ 1 is prime }}{% endif %}fine",
]

# jinja2 fails on each of these too. The second column is the end of Penstock's message.
FAULTS = [
    ("a\n{{ missing.x }}", "line 2: 'missing' is undefined"),
    ("\r\n\r\n{{ 'a'\n + data.z }}", "line 4: dict has no key 'z'"),
    ("{{ 'a' + 1 }}", "'+' doesn't work on str and int"),
    ("{{ 'a' < nothing }}", "'<' doesn't work on str and None"),
    ("{{ 1 // zero }}", "division by zero"),
    ("{{ 1 in text }}", "expected a string, found int"),
    ("{{ nothing[1:] }}", "expected a string or list to slice, found None"),
    ("{% for x in nothing %}{% endfor %}", "expected something to loop over, found None"),
    ("{{ numbers | select | length }}", "found generator"),
    ("{{ missing | tojson }}", "'missing' is undefined"),
    ("{{ numbers.append(1) }}", "'append' would change a list, which a template may not do"),
    ("{{ data.update({}) }}", "'update' would change a dict, which a template may not do"),
    ("{{ text.__class__.x }}", "str has no attribute '__class__'"),
    ("{% set data.b = 1 %}", "expected a namespace to assign to, found dict"),
    ("{% set a, b = numbers %}", "expected 2 values to unpack, found 5"),
    ("{{ {numbers: 1} }}", "a list can't be a key"),
    ("{{ data in data.keys() }}", "a dict can't be a key"),
    ("{{ data.get(data.keys()) }}", "a dict_keys can't be a key"),
    ("{{ text | trim(x=1) }}", "wrong arguments for trim(chars?)"),
    ("{{ text | replace('a') }}", "replace needs the argument 'new'"),
    ("{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}", "takes at most 1 arguments"),
    ("{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}", "takes no argument 'a'"),
    ("{{ '%d %d' % 1 }}", "too few values for the format"),
    ("{{ '{x}'.format(1) }}", "no value for the field 'x' of the format"),
    ("a{{ raise_exception('No ' ~ 1 ~ ' %s') }}", "No 1 %s"),
    ("\n\n{{ text | from_json }}", "line 3: the filter 'from_json' is not supported"),
    ("{{ 1 is prime }}", "the test 'prime' is not supported"),
    ("{% do x %}", "the tag 'do' is not supported"),
    ("\n{% include 'x' %}", "line 2: the tag 'include' is not supported"),
    ("{% if 1 %}\n", "expected 'endif', found 'the end of the template'"),
    ("{% for x in y %}\n{% endif %}", "line 2: expected 'endfor', found 'endif'"),
    ("{% endfor %}", "expected the start of a statement, found 'endfor'"),
    ("{% break %}", "'break' outside a loop"),
    ("{% set true = 1 %}", "'true' can't be assigned to"),
    ("{{ }}", "expected an expression, found '}}'"),
    ("{{ 1 2 }}", "expected the end of the tag, found '2'"),
    ("{{ (1] }}", "expected ')', found ']'"),
    ("a\n{{ 1\n\n", "line 2: a tag or a bracket in it isn't closed"),
    ("{{ 'a }}", "a string isn't closed"),
    ("{{ 'a\\", "a string isn't closed"),
    ("{# a", "a comment isn't closed"),
    ("{% raw %} a", "'raw' has no 'endraw'"),
    ("{{ a ? b }}", "unexpected character '?'"),
    ("{{ '\\x4' }}", "an escape needs 2 hexadecimal digits"),
]

# jinja2 renders these. The second column is what Penstock says that it lacks.
REFUSALS = [
    ("{{ text | wordwrap }}", "the filter 'wordwrap'"),
    ("{{ words | map('urlencode') | list }}", "the filter 'urlencode'"),
    ("{{ text.expandtabs() }}", "'expandtabs'"),
    ("{% block a %}{% endblock %}", "the tag 'block'"),
    ("{{ 2 ** 200 }}", "an integer of more than 128 bits"),
    ("{{ numbers | select }}", "printing a generator"),
    ("{{ schema.items }}", "printing a function"),
]
