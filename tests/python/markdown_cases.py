"""Markdown for the chat page's renderer."""

import random

ANSWER = """\
## Binary search

It finds a value in a **sorted** list in *O(log n)* steps, by halving `items` each time.

1. Look at the middle item.
2. Keep the half that can hold the value:
   - the left one if the value is smaller,
   - the right one otherwise.

```python
def search(items, value):
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if items[middle] < value else (low, middle)
    return low
```

| Items | Linear | Binary |
| :-- | --: | --: |
| A thousand | 1,000 | **10** |
| A million | 1,000,000 | **20** |

> Python has it as [`bisect`](https://docs.example/bisect).
"""

CASES = [
    ANSWER,
    ANSWER.replace("\n", "\r\n"),
    "# One\n###### Six ##\n####### seven\n#none\n\nTitle\n===\nOther\n---\n***\n_ _ _",
    "Roses are red,\nviolets blue.  \nHard\\\nbreak",
    "***both*** **a *b* c** *a **b** c* ~~gone~~ ~kept~ snake_case_name 2 * 3 * 4 _a_ __b__",
    "**Note:** x, **a**b, a**b**, *(a)*, **unclosed, *a**b*, 日本語**太字**です",
    r"\*not\* \` \\ \a &amp; &lt;b&gt; &#65; &#x1F600; &#0; &nothing; AT&T",
    "`a` ``b ` c`` `` `d` `` `*e*` `unclosed ``` x",
    '[a](https://a.example/x_(y)) [*b*](http://b.example "title") [c] [d] (e) <https://f.example>',
    "[mail](mailto:a@b.example) [https://a.example](https://b.example) [a [b] c](https://c.example)",
    "3. three\n4. four\n\n1) other\n\n- a\n\n- b\n+ c\n\nIn\n1984. A year",
    "- a\n  - b\n    - c\n  - d\n- e\nlazy\n-\n- f",
    "1. Run:\n\n   ```sh\n   make\n\n     test\n   ```\n2. Then\n   > quote\n\n   more",
    "-\ta\n\t- b\n\n```make\nall:\n\tcc a.c\n```",
    "> a\nlazy\n> > b\n>\n> - c\n> - d\n\n> e",
    "````md\n```c\nx\n```\n````\n~~~\n```\n~~~\n\n    indented\n\n    code\n\n```\nopen",
    "Text\n| a | b | c |\n|:-:|---|--:|\n| `x\\|y` | | *z* |\n\na | b\n- | -\n\n| a |\n|---|",
    "<b>bold</b> <!-- note --> a < b > c",
]

# What the page shows while the text is still growing, as finished Markdown.
GROWING = {
    "a **bold": "a **bold**",
    "a **bold*": "a **bold**",
    "a **": "a",
    "a *b* and `co": "a *b* and `co`",
    "2*3 is": "2\\*3 is",
    "see [this](https://a.exa": "see this",
    "```py\nx = 1\n``": "```py\nx = 1\n```",
    "Steps:\n-": "Steps:",
    "**never closed\n\n- a **b": "\\*\\*never closed\n\n- a **b**",
    "# A *b": "# A *b*",
}

HOSTILE = [
    "<script>alert(1)</script> <img src=x onerror=alert(1)> <iframe src=other></iframe>",
    "<style>*{display:none}</style><meta http-equiv=refresh content=0><base href=other/>",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](<java\tscript:alert(1)>)",
    "[d](data:text/html,x) [e](//other.invalid) [f](slots) [g](file:///x) <javascript:alert(1)>",
    "[h](&#106;avascript:alert(1)) &lt;script&gt;alert(1)&lt;/script&gt;",
    '![picture](https://other.invalid/a.png) [i](https://other.invalid/"onclick="alert(1))',
    '```"><script>alert(1)</script>\n</code></pre><script>alert(1)</script>\n```',
    "| <svg onload=alert(1)> |\n|---|\n| <form action=other><input autofocus> |",
]


def pathological(n):
    """Texts on which a careless parser takes quadratic time or recurses without end."""
    repeated = ["[", "[a](", "[a](<", '[a](b "', "*a ", "a* ", "*a_ ", "> ", "- ", "<http://", "|"]
    repeated += ["[http://a", "#", " ", "`", "\\", "-\t", "&#", "~~a "]
    return [f"{text * n}x" for text in repeated] + [
        "*" * n + "a" + "*" * n,
        "*a **b " * (n // 10) + "c** d* " * (n // 10),
        "a**b" + "c* " * n,
        "a" + " " * n + "b\n# a" + " " * n + "#b",
        "".join("`" * i + "a" for i in range(1, int(n**0.5))),
        "|a" * (n // 10) + "\n" + "|-" * (n // 10) + "\n" + "a\n" * (n // 10),
        "- " * 30 + "a" + "\n" * n,
    ]


def random_documents(count):
    rng = random.Random(1)
    starts = ["", "", "", "- ", "- ", "* ", "1. ", "2. ", "  ", "   ", "  - ", "> ", "# "]
    words = ["a", "bc", " ", " ", "*", "**", "***", "_", "__", "`", ".", "\\*", "[d](http://e.f)"]

    def line():
        if rng.random() < 0.25:
            return rng.choice(["", "", "", "```", "  ```", "---", ">"])
        text = "".join(rng.choices(words, k=rng.randint(0, 9)))
        return rng.choice(starts) + rng.choice(starts[:8]) + f"x{text}".strip()

    return ["\n".join(line() for _ in range(rng.randint(1, 8))) + "\n" for _ in range(count)]
