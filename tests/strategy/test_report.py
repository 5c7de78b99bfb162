"""The HTML report, as markup and in a real browser."""

import itertools
import re
import shutil
import time
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from huggingface_hub import hf_hub_download
from playwright.sync_api import sync_playwright

import stratagemm as sg
from stratagemm.core.timing import duration
from stratagemm.graph.ir import display
from stratagemm.strategy import report
from stratagemm.strategy.explanation import Candidate, Decision, Explanation

AWKWARD_NAMES = [
    "</script><script>alert(1)</script>",
    "</style></title></svg></iframe><b>",
    'a"b\n',
    '" autofocus onfocus="alert(1)',
    "<img src=x onerror=alert(1)>",
    "&amp;",
    "nul\0",
    "\ud800",
    "\u202eright to left",
    "行列" * 40,
    "x" * 10_000,
]


def node(at, reads=(), provider="llvm", **fields):
    chosen = f"batch_matmul.{provider}"
    candidates = [
        Candidate(chosen, 30, "chosen", f"the best for {at}"),
        Candidate("batch_matmul.other", 20, "rejected", f"too small for {at}"),
    ]
    plain = Decision(f"n{at}", "batch_matmul", "float32", chosen, candidates, [], at, list(reads), [], [])
    return replace(plain, **fields)


def explained(nodes):
    return Explanation("llvm", nodes, [])


def named_everywhere(name):
    chosen = f"op.{name}"
    candidates = [Candidate(chosen, 1, "chosen", name, 1e-3)]
    first = Decision(name, name, name, chosen, candidates, [name], 0, [], [name], [name], 1e-3)
    return Explanation(name, [first, replace(first, step=1, reads=[0])], [name])


def three_nodes(target="llvm -libs=mkl"):
    g = sg.Graph()
    q, k, v = (g.input(name, ("batch", 128, 64), "float32") for name in "qkv")
    g.output("out", sg.batch_matmul(sg.softmax(sg.batch_matmul(q, k, transpose_b=True)), v))
    return sg.explain(g, target=target)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def of_class(self, name):
        return [attributes for _, attributes in self.tags if name in attributes.get("class", "").split()]

    def skeleton(self):
        return [(tag, *attributes) for tag, attributes in self.tags]


def segments(path):
    """Each stretch of an edge, as its two ends."""
    x = y = 0
    for command, numbers in re.findall(r"([A-Za-z])([^A-Za-z]+)", path):
        start, (*first, last) = (x, y), map(float, numbers.split())
        if command == "M":
            x, y = first[0], last
            continue
        x, y = (last, y) if command == "H" else (x, last) if command == "V" else (x + first[2], y + last)
        yield start, (x, y)


def assert_drawn_clearly(explanation):
    parsed = Parsed(report.page(explanation))

    def corners(shape):
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return x, y, x + width, y + height

    def box_at(x, y):
        touched = (at for at, (x0, y0, x1, y1) in enumerate(boxes) if x0 <= x <= x1 and y0 <= y <= y1)
        return next(touched, None)

    boxes, ports = ([*map(corners, parsed.of_class(kind))] for kind in ("box", "port"))
    drawn, lanes = [], []
    for edge in parsed.of_class("edge"):
        stretches = list(segments(edge["d"]))
        ends = box_at(*stretches[0][0]), box_at(*stretches[-1][1])
        drawn += [ends] * (None not in ends)
        for start, end in stretches:
            (left, right), (top, bottom) = map(sorted, zip(start, end, strict=True))
            assert not any(
                left < x1 and x0 < right and top < y1 and y0 < bottom for x0, y0, x1, y1 in boxes + ports
            )
            lanes += [(ends[0], left, top, bottom)] * (left == right)
    assert len(boxes) == len(explanation.nodes)
    assert drawn == [(source, at) for at, x in enumerate(explanation.nodes) for source in x.reads]
    for (a, a_x, a_top, a_bottom), (b, b_x, b_top, b_bottom) in itertools.combinations(lanes, 2):
        assert a == b or a_x != b_x or a_bottom <= b_top or b_bottom <= a_top, "two results share a line"


@pytest.mark.parametrize("target", ["llvm", "llvm -libs=mkl", "cuda -libs=cublas,cudnn"])
def test_minilm_is_drawn_clearly(target):
    graph = sg.from_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert_drawn_clearly(sg.explain(graph, target=target))


def test_a_dense_graph_with_many_ports_is_drawn_clearly():
    names = [f"a_long_name_{index}" for index in range(9)]
    nodes = [node(at, range(at), step=at // 3, inputs=names[:at], outputs=names[at:]) for at in range(16)]
    assert_drawn_clearly(explained(nodes))


def test_the_page_holds_every_candidate_and_note():
    explanation = three_nodes()
    texts = Parsed(report.page(explanation)).texts
    assert {explanation.target, *explanation.notes} <= set(texts)
    for candidate in (candidate for x in explanation.nodes for candidate in x.candidates):
        assert {candidate.name, candidate.status, candidate.reason} <= set(texts)
    assert not {"Time", "Tuned"} & set(texts)


def test_a_chain_is_framed():
    g = sg.Graph()
    f, p = (g.input(name, ("batch", 4, 4), "float32") for name in "fp")
    g.output("next", f @ p @ f.mT)
    assert "2 nodes, one step" in Parsed(report.page(sg.explain(g))).texts


def test_a_shared_steps_time_counts_once():
    chain = [node(at, step=0, seconds=3e-3) for at in range(3)]
    parsed = Parsed(report.page(explained([*chain, node(3, provider="mine", seconds=1e-3), node(4)])))
    text = "|".join(parsed.texts)
    assert "5 nodes in 3 steps, 4 ms in all" in text
    assert "llvm|generated for the CPU|4|3 ms|75%|mine|registered by you|1|1 ms|25%" in text
    assert len(parsed.of_class("time")) == 2


def test_no_nodes_and_no_time():
    assert "nothing to compute" in report.page(explained([]))
    instant = node(0, seconds=0.0, candidates=[Candidate("batch_matmul.llvm", 1, "chosen", "", 0.0)])
    assert "0 ns in all" in report.page(explained([instant]))


@pytest.mark.parametrize(
    ("seconds", "text"), [(42e-9, "42 ns"), (1.234e-5, "12.3 µs"), (9.997e-4, "1 ms"), (1234, "1,234 s")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize("name", AWKWARD_NAMES, ids=range(len(AWKWARD_NAMES)))
def test_names_stay_text(name):
    explanation = named_everywhere(name)
    page = report.page(explanation).encode().decode()
    assert display(name) in Parsed(page).texts
    assert Parsed(page).skeleton() == Parsed(report.page(named_everywhere("plain"))).skeleton()
    ((tag, attributes),) = Parsed(report.embedded(explanation).encode().decode()).tags
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "", page)


SHAPES = {
    "residual": lambda at, count: node(at, range(max(at - 2, 0), at), seconds=1e-3),
    "one source": lambda at, count: node(at, [0]) if at else node(0, name="x" * count),
    "one sink": lambda at, count: node(at, range(at if at == count - 1 else 0)),
    "one step": lambda at, count: node(at, step=0, provider=f"p{at}", seconds=1.0),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_size_and_time_are_linear(shape):
    def cost(count):
        explanation = explained([SHAPES[shape](at, count) for at in range(count)])
        start = time.process_time()
        return len(report.page(explanation)), time.process_time() - start

    (small_size, small_time), (size, seconds) = cost(500), cost(5000)
    assert size < 10.5 * small_size
    assert seconds < 40 * small_time


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML as a file, and fails on any dialog, any other request and any complaint in the console."""
    file, incidents = tmp_path / "report.html", []

    def open_page(html, **options):
        file.write_text(html, encoding="utf-8")
        tab = browser.new_page(**options)
        tab.on("dialog", lambda dialog: (incidents.append(dialog.message), dialog.dismiss()))
        tab.on("console", lambda message: incidents.append(message.text))
        tab.on("request", lambda request: request.url == file.as_uri() or incidents.append(request.url))
        tab.goto(file.as_uri())
        return tab

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not incidents


def shown(view):
    return view.locator("article:visible").inner_text()


@pytest.mark.parametrize("width", [1280, 600])
def test_a_click_or_a_key_shows_the_candidates(visit, width):
    nodes = [node(at, range(max(at - 1, 0), at), name="same") for at in range(60)]
    nodes[40].candidates[1] = Candidate("batch_matmul.slow", 20, "outranked", "it measured slower", 25e-6)
    tab = visit(report.page(explained(nodes)), viewport={"width": width, "height": 720})
    tab.keyboard.press("Tab")
    tab.keyboard.press("ArrowDown")
    assert "too small for 1" in shown(tab)

    box = tab.locator(".box").nth(40)
    box.evaluate("box => box.scrollIntoView()")
    place = box.bounding_box()
    tab.mouse.click(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
    assert all(text in shown(tab) for text in ("the best for 40", "it measured slower", "25 µs"))
    assert 0 <= tab.locator("article:visible").bounding_box()["y"] < 600
    tab.locator("article:visible label").first.click()
    assert "the best for 39" in shown(tab)


def test_awkward_names_run_no_script_and_keep_to_the_window(visit):
    for name in AWKWARD_NAMES:
        # The escaping must hold without the policy's help.
        page = report.page(named_everywhere(name))
        tab = visit(re.sub(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page))
        tab.get_by_role("radio").last.click()
        assert tab.locator("article:visible h2").text_content() == display(name)
        assert not tab.locator("script, img, b").count()
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        tab.close()


def test_the_policy_stops_a_script(browser):
    tab = browser.new_page()
    tab.set_content(report.page(three_nodes()).replace("<body>", "<body><script>window.ran = true</script>"))
    assert tab.evaluate("window.ran") is None
    tab.close()


def test_light_and_dark(visit):
    page, background = report.page(three_nodes()), "getComputedStyle(document.body).backgroundColor"
    light, dark = (visit(page, color_scheme=scheme).evaluate(background) for scheme in ("light", "dark"))
    assert light == "rgb(255, 255, 255)" != dark


def test_cells_leave_the_notebook_and_each_other_alone(visit):
    cell = report.embedded(explained([node(0), node(1, [0])]))
    tab = visit(f"<!DOCTYPE html><meta charset=utf-8><article>the notebook's own</article>{cell}{cell}")
    first, second = (tab.frame_locator("iframe").nth(index) for index in range(2))
    first.get_by_role("radio").last.click()
    assert "the best for 1" in shown(first)
    assert "the best for 0" in shown(second)
    assert shown(tab) == "the notebook's own"
