"""Tests of the hand-in's Markdown: text is rendered as it was meant, or a diagnostic names its line."""

import html
import random
import re
import time
import unicodedata

import pytest

from polelab.report.markdown import MarkdownDocument


def extract_text(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup)).strip()


def render_without_diagnostics(source):
    document = MarkdownDocument(source)
    assert document.warnings + document.errors == []
    return document.render_html()


@pytest.mark.parametrize(
    "source",
    [
        "A belt is $3 and a rail is $14.",
        "From 3$ to 14$, or $3-$14",
        "mass ($) and length ($)",
        "r = 2 - x**2 - theta**4",
        "r = 3*abs(x) + 0.5*(1-cos(t))*dt",
        "θ**2 + ω**2 + |x|*|v|*2",
        "V^*(s) = max Q^*(s, a), so Q*(s) > V*(s)",
        "步数*2，学习率*3",
        "(a+b)*-1 + (c)*-2",
        "[1]: Sutton",
        "[^1]: Barto",
        "x < 1 & y > 2",
    ],
)
def test_plain_text_is_unchanged(source):
    assert render_without_diagnostics(source) == f"<p>{html.escape(source, quote=False)}</p>\n"


@pytest.mark.parametrize(
    "source, expected_html",
    [
        ("**原因：**步数太少", "<strong>原因：</strong>步数太少"),
        ("这是**“最好”**的", "这是<strong>“最好”</strong>的"),
        ("取**0.001**时", "取<strong>0.001</strong>时"),
        ("**r = x**2 + y**2** and *this*", "<strong>r = x**2 + y**2</strong> and <em>this</em>"),
        ("**DQN**(deep) **Note:**text", "<strong>DQN</strong>(deep) <strong>Note:</strong>text"),
        ("m<sub>p</sub><br>s<sup>2</sup>", "m<sub>p</sub><br>s<sup>2</sup>"),
        ("<center>**a**</center>", "<center><strong>a</strong></center>"),
        ('<span onclick="f()" style="color:red;background:url(a)">a</span>', '<span style="color:red">a</span>'),
        ("1. a\n5. b\n5. c", '<li value="5">b</li>\n<li>c</li>'),
        ("| a | b |\n|-|-|\n| `x|y` | `x\\|y` |", "<td><code>x|y</code></td>\n<td><code>x|y</code></td>"),
        ("|a|b|\n|-|-|\n|5$|10$|", "<td>5$</td>\n<td>10$</td>"),
        ("```\n| $|x|$\n![](a)\n```", "<code>| $|x|$\n![](a)\n</code>"),
    ],
)
def test_markup_is_rendered(source, expected_html):
    assert expected_html in render_without_diagnostics(source)


@pytest.mark.parametrize(
    "source, expected_formulas",
    [
        (r"It is $8, and it reads $\theta$ at 12$^\circ$.", [r"\theta", r"^\circ"]),
        ("So:\n$$\na\n=\nb\n+ c\n$$\nwhere $c$ is", ["a\n=\nb\n+ c", "c"]),
        ("So: $$ a\n- b $$ and $$ c\n=\nd $$", ["a\n- b", "c\n=\nd"]),
        ("> $$\n> a\n> =\n> b\n> $$", ["a\n=\nb"]),
        ("1. So\n   \\[\n   a\n   - b\n   \\]\n2. \\( k \\)", ["a\n- b", "k"]),
        ("\\begin{align}\na &= b\n+ c\n\\end{align}", ["\\begin{align}\na &= b\n+ c\n\\end{align}"]),
        ("| $|x|$ | b |\n|-|-|\n| $\\|x\\|$ | \\(|y|\\) |", ["|x|", r"\|x\|", "|y|"]),
        ("```math\nQ = r\n+ 1\n```\n> ```Math\n> |x|\n> ```", ["Q = r\n+ 1", "|x|"]),
        ("$$\n[\na\n]\n$$", ["[\na\n]"]),
        (r"角度$\theta_\text{最大，} \mbox{度} \textbf{好}$。", [r"\theta_\text{最大，} \mbox{度} \textbf{好}"]),
        ("$a$$b$ `$c$` \\$d\\$", ["a", "b"]),
    ],
)
def test_formulas_are_found(source, expected_formulas):
    assert [formula.latex for formula in MarkdownDocument(source).formulas] == expected_formulas
    assert not re.search("<h[12]|<ul", render_without_diagnostics(source))


@pytest.mark.parametrize(
    "latex, expected_text, row_count",
    [
        (r"\begin{aligned} a &= 1 \\ &= 2 \end{aligned}", "a=1=2", 2),
        (r"\begin{split} a &= 1 \\[4pt] &= 2 \end{split}", "a=1=2", 2),
        (r"a = 1 \\ b = 2", "a=1b=2", 2),
        (r"a &= 1 \\ b &= 2 \tag{7}", "a=1b=2(7)", 2),
        (r"a = 1 \tag{7}", "a=1(7)", 1),
        (r"\arg\max_a Q", "argmaxaQ", 0),
        (r"\mathbf{x} = \boxed{95% k}", "\N{MATHEMATICAL BOLD SMALL X}=95%k", 0),
        (r"\text{net_arch} \mbox{<b>}", "net_arch<b>", 0),
    ],
)
def test_formula_keeps_its_symbols_and_rows(latex, expected_text, row_count):
    markup = render_without_diagnostics(f"$$ {latex} $$")
    assert extract_text(markup).replace("\N{FUNCTION APPLICATION}", "") == expected_text
    assert markup.count("<mtr>") == row_count


@pytest.mark.parametrize(
    "source, expected_path, expected_caption",
    [
        ("Cheap, $5:\n![](a.png)\nGood, 20$", "a.png", ""),
        ("![With [8, 8] and $k$](图（1）.png)", "图（1）.png", "With [8, 8] and k"),
        ('![a](b.png "c")', "b.png", "a c"),
        ('<img src="a b.png" alt="x &lt; 1" style="zoom:40%;" />', "a b.png", "x < 1"),
        ("<div align=center>\n    <IMG width=200\n src=a.png>\n</div>", "a.png", ""),
        ("<table><tr>\n<td><img src='a.png'></td>\n</tr></table>", "a.png", ""),
    ],
)
def test_embed_is_found(source, expected_path, expected_caption):
    (embed,) = MarkdownDocument(source).embeds
    assert embed.path == expected_path
    assert extract_text(embed.caption) == expected_caption
    assert expected_path in render_without_diagnostics(source)


@pytest.mark.parametrize(
    "source, code, expected_text",
    [
        (r"$\thetta$", "invalid_formula", r"\thetta"),
        (r"$\left( a \\ b \right)$", "invalid_formula", r"a \\ b"),
        (r"$\eqref{none}$", "invalid_formula", "none"),
        ("$$" + "x+" * 60 + "1$$", "wide_formula", "x+1"),
        (r"$ \theta $", "unmatched_dollar", r"$ \theta $"),
        (r"64$\times$64", "unmatched_dollar", r"64$\times$64"),
        ("\\[ a\n# b \\]", "unclosed_formula", r"\[ a"),
        ("价格是5$，另一个是10$。", "text_in_formula", "另一个是10"),
        ("5$，10$", "text_in_formula", "10"),
        ("[\nr = \\frac{1}{x}\n]", "bare_bracket", r"\frac{1}{x}"),
        ("[\nr\n=\n1\n]", "bare_bracket", "r"),
        (r"[ r = \frac{1}{x} ]", "bare_bracket", r"\frac{1}{x}"),
        ("```math\n\\thetta\n```", "invalid_formula", r"\thetta"),
        ("![a][b]", "invalid_embed", "![a][b]"),
        ("<script>f()</script>", "unsupported_html", "<script>f()</script>"),
        ("a<b and c>d", "unsupported_html", "a<b and c>d"),
        ("<!-- ![](a.png) -->", "unsupported_html", "![](a.png)"),
        ("<sub>a", "unclosed_tag", "a"),
        ("|---|---|---|", "invalid_table", "|---|"),
        ("[a](b.pdf)", "file_link", "a"),
    ],
)
def test_warning_names_line_and_text_stays(source, code, expected_text):
    document = MarkdownDocument(f"# Title\n\n`two\nlines`\n{source}")
    assert [(warning.line, warning.code) for warning in document.warnings] == [(5, code)]
    assert expected_text in extract_text(document.render_html())


def test_document_with_errors_renders_closed_elements_and_text_embeds():
    markup = MarkdownDocument("$$ a\n\n</main></div><center>![<i>b](<c&d>)\n\n```\ne").render_html()
    assert markup.count("<center>") == markup.count("</center>") == 1
    assert "</div>" not in markup
    assert "</main>" not in markup
    assert "<i>b</i> <code>[c&amp;d]</code>" in markup


@pytest.mark.parametrize("unit", ["![", "![](", "![]（", "$a ", "\\(", "`", "<div>", "- \\[\n", "> "])
def test_parse_time_is_linear(unit):
    def measure_time_s(length):
        start_s = time.process_time()
        MarkdownDocument("a " + unit * (length // len(unit)))
        return time.process_time() - start_s

    assert measure_time_s(32_000) < 24 * measure_time_s(4_000) + 0.1  # quadratic growth gives a factor of 64


# W stands for a unique word, N for a unique number and P for a unique image path.
INLINE_TEMPLATES = (
    *"W N $N N$ **W** *W* W**N N*W `W` ~~W~~ $W$ $$N$$ $W_{N}$ $\\W$ **W：**W [W] [W]: [W](W) <W> <sub>W</sub>".split(),
    *("![W](P)", '![W](P "W")', '<img src="P" alt="W">', "\\(N\\)", "\\[N\\]", "<b W>", "<!-- W -->", "$N \\\\ N$"),
    *"$ $$ * ** ` | \\( \\[ \\] ![ ] ( ) < > <center> </center> <table> <td> <br> \\begin{align} \\end{align}".split(),
)
LINE_PREFIXES = ("", "", "", "", "# ", "- ", "+ ", "> ", "    ", "| ", "```", "[W]: ", "> " * 25, "- " * 12)
WHOLE_LINES = ("", "", "", "$$", "=", "---", "```", "| W | W |\n|---|---|", "N. W\nN. W")


def generate_source(generator):
    """Return random Markdown, and the unique words, numbers and paths in it."""
    lines = []
    for _ in range(generator.randint(3, 15)):
        pieces = generator.choices(INLINE_TEMPLATES, k=generator.randint(1, 6))
        line = generator.choice(LINE_PREFIXES) + " ".join(pieces)
        lines.append(generator.choice(WHOLE_LINES) if generator.random() < 0.4 else line)
    values = []

    def create_value(match):
        number = 70_000 + len(values)
        values.append({"W": f"w{number}", "N": f"{number}", "P": f"p{number}.png"}[match[0]])
        return values[-1]

    return re.sub("[WNP]", create_value, "\n".join(lines)), values


@pytest.mark.parametrize("seed", range(4))
def test_every_word_number_and_image_is_on_page_or_in_diagnostic(seed):
    generator = random.Random(seed)
    for _ in range(150):
        source, values = generate_source(generator)
        document = MarkdownDocument(source)
        markup = re.sub(r'<li value="(\d+)">', r"\1", document.render_html())
        messages = [diagnostic.message for diagnostic in document.warnings + document.errors]
        output = unicodedata.normalize("NFKC", extract_text(markup)) + " ".join(messages)
        assert [value for value in values if value not in output] == [], source
