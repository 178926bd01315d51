"""The HTML that a hand-in may contain: the allow-list, and the sanitizer that enforces it."""

from html.parser import HTMLParser

import nh3

BLOCK_TAGS = frozenset("center div p figure figcaption table caption thead tbody tr th td ul ol li hr".split())
LAYOUT_TAGS = BLOCK_TAGS | frozenset("br sub sup b strong i em u s del mark small kbd code span font".split())
VOID_TAGS = frozenset({"br", "hr"})  # which have no end tag
_MARKDOWN_TAGS = frozenset("h1 h2 h3 h4 h5 h6 blockquote pre a".split())  # only the Markdown renderer writes these


class HtmlTag(HTMLParser):
    """One parsed start or end tag. `name` is "" for other markup, such as a comment."""

    def __init__(self, markup: str) -> None:
        super().__init__()
        self.name = ""
        self.attributes: dict[str, str | None] = {}
        self.is_end_tag = False
        if markup[1] not in "!?":
            self.feed(markup)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.name = tag
        self.attributes = dict(attrs)

    def handle_endtag(self, tag: str) -> None:
        self.is_end_tag = not self.name  # <br/> calls both handlers
        self.name = tag

    @property
    def is_layout(self) -> bool:
        """True for a tag in LAYOUT_TAGS. An attribute without a value indicates prose, as in "a<b and c>d"."""
        return self.name in LAYOUT_TAGS and None not in self.attributes.values()


def sanitize_html(markup: str) -> str:
    """Return `markup` with only the allowed tags and attributes, and with every element closed."""
    return nh3.clean(
        markup,
        tags=set(LAYOUT_TAGS | _MARKDOWN_TAGS),
        attributes={
            "*": {"align", "style"},
            "a": {"href", "title"},
            "font": {"color"},
            "li": {"value"},
            "ol": {"start"},
            "td": {"colspan", "rowspan"},
            "th": {"colspan", "rowspan"},
        },
        filter_style_properties={"color", "text-align"},
        url_schemes={"http", "https", "mailto"},
    )
