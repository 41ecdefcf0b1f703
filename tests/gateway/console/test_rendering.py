from urllib.parse import quote

from playwright.sync_api import expect

from support.provider import Gate, call, delta, finish, say

MARKDOWN = {
    "# Title #": "<h3>Title</h3>",
    "*a* **b** ***c*** ~~d~~": "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del></p>",
    "*a **b** c*": "<p><em>a <strong>b</strong> c</em></p>",
    "snake_case_name, 2 * 3 * 4, \\*no\\*": "<p>snake_case_name, 2 * 3 * 4, *no*</p>",
    "`` a`*b* `` and `open": "<p><code>a`*b*</code> and `open</p>",
    "one\r\ntwo\n\n---": "<p>one<br>two</p><hr>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "3. a\n   - b\n\n4. [x] c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>☑ c</p></li></ol>',
    "````\n```\n*a*\n````\nb": '<div class="code"><pre><code>```\n*a*</code></pre></div><p>b</p>',
    "a|b\n-|-:\n\\|": '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
    '<tbody><tr><td>|</td><td class="right"></td></tr></tbody></table></div>',
    "[a](https://a.test/x_(y))": '<p><a href="https://a.test/x_(y)">a</a></p>',
    "(see https://a.test/b).": '<p>(see <a href="https://a.test/b">https://a.test/b</a>).</p>',
    "[https://a.test](https://b.test)": '<p><a href="https://b.test/">https://a.test (b.test)</a></p>',
    "![cat](https://a.test/c.png)": '<p><a href="https://a.test/c.png">Image: cat</a></p>',
    "z\n\n    - *x*\n\n\ty\n\nb\n    c": "<p>z</p>"
    '<div class="code"><pre><code>- *x*\n\ny</code></pre></div><p>b<br>c</p>',
    "[a][1], [Two] [b][no]\n\n[1]: https://a.test/1 'T'\n[two]: <https://a.test/2>": "<p>"
    '<a href="https://a.test/1">a</a>, '
    '<a href="https://a.test/2">Two</a> [b][no]</p>',
    "[a](//a.test) [b](https://me@a.test)": "<p><span>a</span> <span>b</span></p>",
}
RENDER = """async ([texts, streamed]) => {
    const { markdownView } = await import("/console/markdown.js");
    return texts.map((text) => {
        const { node, update } = markdownView();
        for (let end = streamed ? 1 : text.length; end <= text.length; end++) update(text.slice(0, end));
        return node.innerHTML.replace(/ (dir|title|target|rel)="[^"]*"/g, "");
    });
}"""
HOSTILE = (
    "<script>window.ran = 1</script><img src=/x onerror=window.ran=1><style>*{display:none}</style> "
    "[a](javascript:window.ran=1) [b](data:text/html,x) <javascript:window.ran=1> ![c](data:image/png;base64,AA)"
)


def test_markdown_becomes_the_expected_nodes(console):
    rendered = console.page.evaluate(RENDER, [list(MARKDOWN), False])
    assert dict(zip(MARKDOWN, rendered, strict=True)) == MARKDOWN


def test_markdown_ends_the_same_when_it_arrives_a_character_at_a_time(console):
    texts = [separator.join(MARKDOWN) for separator in ("\n", "\n\n")]
    assert console.page.evaluate(RENDER, [texts, True]) == console.page.evaluate(RENDER, [texts, False])


def test_pathological_markdown_makes_a_bounded_tree(console):
    units = ["*a ", "*a* ", "[", "[a](", "> ", "- ", "- a\n", "`a``", "a\n\n", "|a|b|\n|-|-|\n", " ", "#", "http://a "]
    sizes = console.page.evaluate(
        """async (units) => {
            const { markdownView } = await import("/console/markdown.js");
            const depth = (node) => 1 + [...node.children].reduce((most, child) => Math.max(most, depth(child)), 0);
            return units.map((unit) => {
                const { node, update } = markdownView();
                const line = unit.repeat(3000 / unit.length) + "!\\n";
                update(line.repeat(25) + unit.repeat(2 ** 20 / unit.length));
                const runs = [...node.querySelectorAll("p, .piece")].map((run) => run.textContent.length);
                return [node.querySelectorAll("*").length, depth(node), Math.max(0, ...runs)];
            });
        }""",
        units,
    )
    assert all(nodes < 20_000 and depth < 100 and run < 10_000 for nodes, depth, run in sizes), sizes


def test_a_long_argument_is_shown_whole(console):
    content = "😀" * 3000 + "x" + "😀" * 3000 + "\nword " * 20_000 + "the end"
    console.open(console.create(call("write", content=content, path="long.txt")))
    console.send("go")
    console.page.get_by_text("Show the exact arguments").click()
    expect(console.page.locator(".approval details dt").first).to_contain_text("20,001 lines")
    assert console.page.locator(".approval details pre").first.text_content() == content


def test_hostile_text_stays_text_wherever_it_is_shown(console):
    page = console.page
    (console.server.work / "hostile.txt").write_text(HOSTILE)
    reply = [delta(reasoning_content=HOSTILE), delta(content=HOSTILE), *call("read", path="hostile.txt")]
    console.open(console.create(reply, call("<img src=/x>", **{HOSTILE: HOSTILE}), say("end"), title=HOSTILE))
    console.send(HOSTILE)
    expect(console.answers.last).to_have_text("end")
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    for place in ("#title", ".prompt", ".reasoning", ".step > .markdown", ".output", ".arguments pre >> nth=1"):
        expect(page.locator(place).first).to_contain_text("<script>window.ran = 1</script>")
    assert page.locator("#main :is(script, img, style, a)").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_stream_is_followed_only_while_the_reader_is_at_its_end(console):
    page, first, second = console.page, Gate(), Gate()
    lines = "line\n\n" * 60
    pieces = [delta(content=f"{lines}alpha"), first, delta(content=f"\n\n{lines}beta"), second]
    console.open(console.create([*pieces, delta(content=f"\n\n{lines}gamma"), finish()]))
    console.send("go")
    expect(console.answers.get_by_text("alpha")).to_be_in_viewport()
    page.evaluate("scroller.scrollTop = 200; getSelection().selectAllChildren(document.querySelector('.markdown p'))")
    first.open()
    expect(console.answers).to_contain_text("beta")
    assert page.evaluate("[scroller.scrollTop, getSelection().toString().trim()]") == [200, "line"]
    console.button("Jump to latest").click()
    second.open()
    expect(console.answers.get_by_text("gamma")).to_be_in_viewport()


def test_a_long_session_pages_back_and_takes_in_a_prompt_that_was_queued_before_its_last_page(console):
    session = console.create(say("all read"))
    file = {"media_type": "text/plain", "data": "YQ==", "name": "a.txt"}
    console.rpc("session.prompt", session_id=session, text="queued", files=[file], delivery="queue", resume=False)
    console.provider.script += [[delta(content="Reading"), gate := Gate(), finish()]]
    console.rpc("session.prompt", session_id=session, text="next", files=[file], delivery="queue", resume=False)
    console.page.evaluate(
        """([session_id, token]) => new Promise((resolve) => {
            const socket = new WebSocket(`ws://${location.host}/`, ["tercet", `bearer.${token}`]);
            let answered = 0;
            socket.onmessage = () => ++answered === 998 && resolve(socket.close());
            socket.onopen = () => {
                for (let id = 1; id <= 998; id++) {
                    const params = { session_id, text: `note ${id}`, resume: id === 998 };
                    socket.send(JSON.stringify({ jsonrpc: "2.0", id, method: "session.prompt", params }));
                }
            };
        })""",
        [session, quote(console.server.token, safe="")],
    )
    assert gate.reached.wait(60)
    console.open(session)
    expect(console.answers.last).to_be_in_viewport()
    expect(console.prompts).to_have_count(98)
    console.button("Show earlier messages").click()
    expect(console.prompts).to_have_count(198)
    expect(console.transcript.get_by_text("note 902", exact=True)).to_be_in_viewport()
    gate.open()
    expect(console.prompts.last).to_have_text("nextAttached: a.txt")
    expect(console.transcript.get_by_text("note 902", exact=True)).to_be_in_viewport()
