"""How long the console takes to open a long session, against a short one. It fails if that is over twice as long.

    python -m benchmarks.console [--turns N] [--rounds N]

The time runs from choosing the session to the frame that shows its last answer. It needs Playwright and Chromium.
"""

import argparse
import shutil
import statistics
import sys
import tempfile

import trio
from playwright.sync_api import sync_playwright

import tercet

SHORT_TURNS = 50
MAX_RATIO = 2
OPEN = """([id, last]) => new Promise((resolve) => {
    const start = performance.now();
    const look = () => document.querySelector("#transcript > .step:last-child")?.textContent.startsWith(last)
        ? setTimeout(() => resolve(performance.now() - start))
        : requestAnimationFrame(look);
    location.hash = `#/${id}`;
    look();
})"""


class Echo:
    name, context_window = "echo", None

    async def stream(self, request: tercet.ModelRequest) -> tercet.Answer:
        return tercet.Answer((tercet.TextPart(f"{request.messages[-1].text} " + "**word** " * 20),), "stop")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.console", description=__doc__)
    parser.add_argument("--turns", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    short, long = trio.run(_measure, (SHORT_TURNS, options.turns), options.rounds)
    print(f"{SHORT_TURNS} turns: {short:.0f} ms, {options.turns:,} turns: {long:.0f} ms, ratio {long / short:.2f}")
    sys.exit(long > MAX_RATIO * short)


async def _measure(sizes: tuple[int, int], rounds: int) -> list[float]:
    with tempfile.TemporaryDirectory() as data:
        async with tercet.open_runtime(data, [tercet.Agent(model=Echo())]) as runtime:
            for turns in sizes:
                session = await runtime.create_session(f"ses_{turns}")
                for turn in range(1, turns + 1):
                    await session.wait((await session.prompt(f"Turn {turn} of {turns}.")).id)
            async with tercet.open_gateway(runtime) as gateway:
                return await trio.to_thread.run_sync(_open_each, gateway.console_url, sizes, rounds)


def _open_each(url: str, sizes: tuple[int, int], rounds: int) -> list[float]:
    """The median milliseconds for each size. The sizes take turns, so that a slow minute slows both."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        times: dict[int, list[float]] = {turns: [] for turns in sizes}
        for turns in sizes * (rounds + 1):
            page.evaluate("location.hash = '#/'")
            page.wait_for_selector("#welcome")
            times[turns].append(page.evaluate(OPEN, [f"ses_{turns}", f"Turn {turns} of {turns}."]))
        return [statistics.median(each[1:]) for each in times.values()]


if __name__ == "__main__":
    main()
