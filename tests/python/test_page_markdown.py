"""The chat page's Markdown renderer in Chromium, against markdown-it-py."""

import re
from html.parser import HTMLParser

import pytest
from browsing import chromium, visit
from markdown_cases import ANSWER, CASES, GROWING, HOSTILE, pathological, random_documents
from markdown_it import MarkdownIt

ORACLE = MarkdownIt("commonmark", {"html": False, "breaks": True})
ORACLE.enable(["table", "strikethrough"])
RENDER = """async ([texts, isGrowing]) => {
    const { showMarkdown } = await import("./page/markdown.js");
    return texts.map((text) => {
        const node = document.createElement("div");
        showMarkdown(node, text, isGrowing);
        node.querySelectorAll(".code-bar").forEach((bar) => bar.remove());
        return node.innerHTML;
    });
}"""
BLOCK_TAG = r"(</?(?:p|h\d|[uo]l|li|blockquote|pre|table|thead|tbody|t[rhd]|[hb]r)\b[^>]*>)"


class Outline(HTMLParser):
    def __init__(self):
        super().__init__()
        self.text = ""

    def handle_starttag(self, tag, attributes):
        kept = [(k, v) for k, v in attributes if k in ("href", "title", "start", "style")]
        words = [f"{k}={v.replace(' ', '').rstrip(';')}" for k, v in sorted(kept)]
        self.text += f"<{' '.join([tag, *words])}>"

    def handle_endtag(self, tag):
        self.text += "" if tag in ("br", "hr") else f"</{tag}>"

    def handle_data(self, data):
        self.text += data.replace("<", "&lt;")


def outline(html):
    """Without the page's wrappers and classes, and without the space that HTML doesn't show."""
    parser = Outline()
    parser.feed(html)
    text = re.sub(r"</?div>", "", parser.text)
    text = re.sub(r"(?<!<pre>)<code>[^<]*", lambda code: re.sub(" +", " ", code[0]), text)
    return re.sub(rf"\s*{BLOCK_TAG}\s*", r"\1", text)


def expected(text):
    return outline(ORACLE.render(text).replace("\n</code></pre>", "</code></pre>"))


@pytest.fixture(scope="module")
def page(scripted_session):
    with chromium() as browser, visit(browser, scripted_session.url + "/") as page:
        yield page


def render(page, texts, is_growing=False):
    return page.evaluate(RENDER, [list(texts), is_growing])


def test_documents_match_the_oracle(page):
    texts = CASES + random_documents(1000)
    for text, html in zip(texts, render(page, texts), strict=True):
        assert outline(html) == expected(text), text


def test_unfinished_text_looks_as_it_will(page):
    for text, html in zip(GROWING, render(page, GROWING, is_growing=True), strict=True):
        assert outline(html) == expected(GROWING[text]), text


def test_growing_by_characters_equals_rendering_at_once(page):
    script = """async (texts) => {
        const { showMarkdown } = await import("./page/markdown.js");
        const differing = [];
        for (const text of texts) {
            const grown = document.createElement("div");
            for (let size = 0; size <= text.length + 1; size++) {
                const fresh = document.createElement("div");
                for (const node of [grown, fresh]) {
                    showMarkdown(node, text.slice(0, size), size <= text.length);
                }
                if (grown.innerHTML !== fresh.innerHTML) differing.push(text.slice(0, size));
            }
        }
        return differing;
    }"""
    assert page.evaluate(script, CASES + random_documents(60)) == []


def test_growing_keeps_the_nodes_that_a_reader_may_have_selected(page):
    script = """async (text) => {
        const { showMarkdown } = await import("./page/markdown.js");
        const node = document.createElement("div");
        const parts = () => ["button", "pre code"].map((it) => node.querySelector(it).firstChild);
        showMarkdown(node, text.slice(0, text.indexOf("while")), true);
        const before = parts();
        showMarkdown(node, text);
        return parts().map((part, i) => part === before[i]);
    }"""
    assert page.evaluate(script, ANSWER) == [True, True]


def test_a_bare_address_and_an_image_are_links(page):
    text = "(See https://a.example/b_c_d.) ![cat](https://a.example/cat.png)"
    same = "(See <https://a.example/b_c_d>.) [cat](https://a.example/cat.png)"
    assert outline(render(page, [text])[0]) == expected(same)


@pytest.mark.parametrize("is_growing", [False, True])
def test_hostile_text_makes_only_plain_tags_and_web_links(page, is_growing):
    html = "".join(render(page, HOSTILE, is_growing))
    tags = set(re.findall(r"<(\w[^>]*)>", html))
    links = {tag for tag in tags if tag.startswith("a ")}
    link = r'a href="https://other\.invalid/[^"]*" target="_blank" rel="noopener noreferrer"'
    assert len(links) == 2 and all(re.fullmatch(link, tag) for tag in links)
    plain = {"p", "pre", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert tags - links == plain | {'div class="code"', 'div class="table"'}


def test_pathological_text_renders_with_bounded_nesting(page):
    script = """async (texts) => {
        const { showMarkdown } = await import("./page/markdown.js");
        return texts.map((text) => {
            const node = document.createElement("div");
            showMarkdown(node, text);
            let depth = 0;
            for (let level = [node]; level.length; depth++) {
                level = level.flatMap((parent) => [...parent.children]);
            }
            return depth;
        });
    }"""
    depths = page.evaluate(script, pathological(20_000))
    assert min(depths) >= 2 and max(depths) <= 2 * 24 + 24 + 3  # lists, emphasis, the rest
