"""How soon the live page answers a change, in CPU time of the real server and of Chromium's page.

    python -m benchmarks.serve [--write]

No answer is cached: each change is new to the server. The notes and the curve follow the answer, and are timed apart.
Exits 1 if the median change of a job takes longer than the limit.
"""

import re
import shutil
import subprocess
import sys
from statistics import median

import psutil
from benchmarks.doc_tables import show_table
from benchmarks.plan import usage
from playwright.sync_api import sync_playwright

LIMIT_S = 0.3
JOBS = {
    "Llama 3 8B, FSDP": (
        "model=llama-3-8b&topology=aws-p5&nodes=4&framework=torchtitan&global_batch=256&tokens=100B",
        "sequence=4096 global_batch=768 nodes=6 global_batch=384 tp=2 batch=2 tokens=1T",
    ),
    "Llama 3 70B, pipeline": (
        "model=llama-3-70b&topology=aws-p5&nodes=16&tp=8&pp=4&global_batch=1536&tokens=1T",
        "sequence=4096 nodes=24 pp=8 tp=4 global_batch=768 batch=2 tokens=2T",
    ),
    "Llama 3 70B, does not fit": (
        "model=llama-3-70b&topology=aws-p5&nodes=4&tp=4&global_batch=384&tokens=1T",
        "sequence=4096 nodes=6 pp=2 tp=2 global_batch=768 batch=2 tokens=2T",
    ),
    "ResNet50": ("model=resnet50&topology=aws-p3&nodes=2", "batch=32 nodes=3 batch=48 nodes=40 batch=16 nodes=7"),
}


def time_changes(page, server, address, query, changes):
    """Return the CPU seconds of each change: the server's, the page's, and both for what follows."""
    session, held = page.context.new_cdp_session(page), []
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def used():
        metrics = {one["name"]: one["value"] for one in session.send("Performance.getMetrics")["metrics"]}
        return sum(server.cpu_times()[:2]), metrics["TaskDuration"]

    def finish():
        page.wait_for_selector("#scaling [data-dash-is-loading]", state="attached")
        page.wait_for_timeout(200)
        while held:
            with page.expect_request_finished():
                held.pop().continue_()
        page.wait_for_timeout(600)

    page.route(
        re.compile("_dash-update-component"),
        lambda route: held.append(route) if '["answered.data"]' in route.request.post_data else route.continue_(),
    )
    page.goto(f"{address}?{query}")
    finish()
    times = []
    for key, text in (change.split("=") for change in changes.split()):
        start = used()
        if refused := page.evaluate(CHANGE, [key, text]):
            print(f"{key}={text} is refused: {refused}", file=sys.stderr)
            continue
        answered = used()
        finish()
        times.append((answered[0] - start[0], answered[1] - start[1], sum(used()) - sum(answered)))
    return times


# Types into a control, and ends when the figures and both charts of the step are drawn.
CHANGE = """([key, text]) => new Promise(done => {
  const input = document.querySelector(`[data-key="${key}"] input`), refusal = document.getElementById("refusal");
  new MutationObserver((_, observer) => {
    if (document.body.classList.contains("waiting")) return;
    observer.disconnect();
    setTimeout(() => requestAnimationFrame(() => done(refusal.textContent)), 400);
  }).observe(document.body, {attributes: true});
  Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value").set.call(input, text);
  input.dispatchEvent(new Event("input", {bubbles: true}));
})"""


def main():
    rows = [["Job", "Server", "Page", "Answer: median", "Slowest", "Share of a `predict`", "Then notes and curve"]]
    predict_s, _ = usage("predict llama-3-8b -t aws-p5 --nodes 4 --set framework=torchtitan", ".")
    serve, medians = [sys.executable, "-m", "traincast", "serve", "--port", "0", "--no-open"], []
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as process, sync_playwright() as playwright:
        try:
            address = next(word for word in process.stdout.readline().split() if word.startswith("http"))
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
            for name, job in JOBS.items():
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                server, own, curve = zip(*time_changes(page, psutil.Process(process.pid), address, *job), strict=True)
                page.close()
                whole = [one + other for one, other in zip(server, own, strict=True)]
                medians.append(median(whole))
                cells = [
                    f"{1e3 * one:.0f} ms" for one in (*map(median, (server, own, whole)), max(whole), median(curve))
                ]
                rows.append([name, *cells[:-1], f"{median(whole) / predict_s:.2f}", cells[-1]])
        finally:
            process.terminate()
    show_table("serve", rows, "--write" in sys.argv)
    return 0 if max(medians) < LIMIT_S else 1


if __name__ == "__main__":
    sys.exit(main())
