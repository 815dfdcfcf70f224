"""Normalise mathematical notation, and split it at separators that stand outside all brackets."""

import re

from stridewise.tasks.graders.markers import closing_brace

_GREEK = "alpha beta gamma delta epsilon theta lambda mu rho sigma tau phi omega"
_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("−–—‐‑－", "-"),
        **dict.fromkeys("\u00a0\u2009\u202f\n\r\t~", " "),
        **dict.fromkeys("\u200b\ufeff`€£¥₹", ""),
        **dict.fromkeys("×·⋅∙", "\\cdot "),
        **dict.fromkeys("÷⁄∕", "/"),
        **{chr(0xFF10 + digit): str(digit) for digit in range(10)},
        **{"π": "\\pi ", "∞": "\\infty ", "±": "\\pm ", "∪": "\\cup ", "∈": "\\in ", "∅": "\\emptyset ", "√": "sqrt"},
        **{"≤": "\\le ", "≥": "\\ge ", "≠": "\\ne ", "≈": "\\approx ", "ℝ": "\\mathbb{R}", "％": "%", "，": ","},
        **{letter: f"\\{name} " for letter, name in zip("αβγδεθλμρστφω", _GREEK.split(), strict=True)},
        **{"º": "°", "。": ".", "⩽": "\\le ", "⩾": "\\ge ", "∖": "\\setminus ", "∣": "|", "≡": "\\equiv "},
        **{"½": "\\frac{1}{2}", "⅓": "\\frac{1}{3}", "⅔": "\\frac{2}{3}", "¼": "\\frac{1}{4}", "¾": "\\frac{3}{4}"},
    }
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SIMPLE = re.compile(r"-?[0-9]+(?:[.,/][0-9]+)*")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r" {2,}", " "),
        (r"\\\\(?=[dt]?frac|sqrt|text|pi\b)(?!.*matrix)", r"\\"),
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\,|\\ )(?=\d{3}(?!\d))", ""),
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"\\\\", r" \\\\ "),
        (r"(?<!\\)\\[()\[\]!]|\\?\$|\\(?:left|right)(?:\.|(?![a-z]))|\\[bB]igg?[lr]?(?![a-z])", ""),
        (r"\\(?:displaystyle|textstyle|pounds|euro|bf|rm)(?![a-z])", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|sf|tt)|mbox) ?\{", r"\\text{"),
        (r"\^\{?\\text\{(?:st|nd|rd|th)\}\}?$|\\(?:text)?color\{[a-z]+\}", ""),
        (r"(\\log_)(\d) (?=\d)", r"\1{\2} "),
        (r"\\text\{ ?([ei]) ?\}", r" \1"),
        (r"\\text\{ ?,? ?(or|and) ?\}", r" \1 "),
        (r"\\text\{ ?\}|\{ ?\}(?=\^)", ""),
        (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\(?:text)?degree", "°"),
        (r"\\%", "%"),
        (r"\\times(?![a-z])", r"\\cdot "),
        (r"\\leq?(?:slant)?(?![a-z])|<=", r"\\le "),
        (r"\\geq?(?:slant)?(?![a-z])|>=", r"\\ge "),
        (r"\\neq(?![a-z])|(?<= )!=", r"\\ne "),
        (r"\\colon", ":"),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset "),
        (r"\\var(?=epsilon|phi|theta)", r"\\"),
        (r"\\(?:mid|[lr]?vert|middle ?\|)(?![a-z])", "|"),
        (r"\\operatorname\{(\w+)\}", r"\\\1 "),
        (r"\\mathbb ?([A-Z])|\\mathbf\{([RZ])\}", r"\\mathbb{\1\2}"),
        (r"^\\mathbb\{R\} ?(?:\^\{?\+\}?|_\{ ?> ?0\})$", r"(0,\\infty)"),
        (r"^([a-z]) ?: ?([a-z]) ?\\mapsto", r"\1(\2) ="),
        (r"^[ABDEMNOPQ] ?(?=\([^()]*\d[^()]*,[^()]*\)$)", ""),
        (r"\\text\{ ?([^{}\s]+) (and|or) ?\}", r"\\text{ \1} \2 "),
        (r"(?<![A-Za-z])C_\{?(\w+)\}?\^(?:\{(\w+)\}|(\w))", r"\\binom{\1}{\2\3}"),
        (r"\{([^{}]+)\\choose([^{}]+)\}|^([^{}]+)\\choose([^{}]+)$", r"\\binom{\1\3}{\2\4}"),
        (r"\\[lc]dots[bc]?|\\dots[bc]?|…|\.\.\.", r"\\dots "),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\+/-", r"\\pm "),
        (r"(?<=[\w)]) ?\*\* ?(?=[\d(-])(?!.*\*\*\W*$)", "^"),
        (r"\*\*|__", ""),
        (r"\(? ?(?:\\[bp]?mod|\\text\{ ?\(?mod ?\}|\bmod)(?![a-z]) ?\{?(\w+)\}?\)?", r" \\pmod{\1}"),
        (r"\\equiv(?!.*\\pmod)", "="),
        (r"(?<=\d)\. ?(?=/)", ""),
        (r" {2,}", " "),
    ]
]
_STYLE = re.compile(r"\\(?:mathbf|mathit|boldsymbol|bm|underline|boxed) ?\{|\\text\{(?=[ (]*[-+\\.]?\d|\\frac)")
_TWO_ARGUMENTS = re.compile(r"\\(?:frac|binom)")
_ARGUMENT = re.compile(r" ?(?:(\{)|(\\sqrt ?(?:\{[^{}]*\}|\w)|\\[A-Za-z]+|\w))")
_NESTING = r"(?P<open>\\begin\{|\\langle|[(\[{])|(?P<close>\\end\{[a-zA-Z]*\}|\\rangle|[)\]}])"


def tidy(text: str) -> str:
    """Normalise the notation, and remove delimiters, spacing, styling and currency signs."""
    if _SIMPLE.fullmatch(text):
        return text
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{{{found[0].translate(_RAISED)}}}", text.translate(_CHARACTERS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _with_braces(text)
    for _ in range(20):
        style = _STYLE.search(text)
        if not style or (end := closing_brace(text, style.end())) is None:
            break
        text = text[: style.start()] + text[style.end() : end] + text[end + 1 :]
    text = text.strip(" *").removesuffix(".").strip(" ,;")
    while text.startswith("{") and closing_brace(text, 1) == len(text) - 1 and "," not in text:
        text = text[1:-1].strip()
    return text


def _with_braces(text: str) -> str:
    """Put braces around the arguments of a fraction or a binomial that have none, as in `\\frac{p+3}q`."""
    for command in reversed(list(_TWO_ARGUMENTS.finditer(text))[:100]):
        place = command.end()
        for _ in range(2):
            if not (argument := _ARGUMENT.match(text, place)):
                break
            if argument[2]:
                text = f"{text[:place]}{{{argument[2]}}}{text[argument.end() :]}"
            place = (closing_brace(text, text.index("{", place) + 1) or len(text)) + 1
    return text


def spelling(text: str) -> str:
    """Remove from tidy text what no reader would see. Answers with equal spellings are equal."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"([_^])\{ ?(\w) ?\}", r"\1\2", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=\d), (?=\d{3})", ";", text))


def split(text: str, separator: str) -> list[str]:
    """Return the parts between those matches of a pattern that stand outside all brackets."""
    return split_keeping(text, separator)[::2]


def split_keeping(text: str, separator: str) -> list[str]:
    """Split as `split` does, but return each separator too, between its two parts."""
    parts, depth, start = [], 0, 0
    for found in re.finditer(rf"(?P<cut>{separator})|(?P<begin>\\begin\{{[a-zA-Z]*\}})|{_NESTING}", text):
        if found["cut"] is None:
            depth = max(depth - 1, 0) if found["close"] else depth + 1
        elif depth == 0:
            parts += [text[start : found.start()].strip(), found[0].strip()]
            start = found.end()
    return [*parts, text[start:].strip()]


def bracketed(text: str) -> tuple[str, str] | None:
    """Return the brackets and their content, if one pair encloses the whole text."""
    found = re.fullmatch(r"(\\\{|\\langle|[(\[{])(.*?)(\\\}|\\rangle|[)\]}])", text)
    if not found:
        return None
    depth = 0
    for bracket in re.findall(r"[(\[{)\]}]", found[2]):
        depth += 1 if bracket in "([{" else -1
        if depth < 0:
            return None
    return (found[1] + found[3]).replace("\\", ""), found[2].strip()
