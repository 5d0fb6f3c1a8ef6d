"""Takes the README's picture of the demo's page: `python -m tests.web.picture`."""

import shutil
import signal
import subprocess
import sys

from playwright.sync_api import sync_playwright

from tests.support.web import BROWSER_FLAGS

if __name__ == "__main__":
    with subprocess.Popen(
        [sys.executable, "examples/demo/demo.py", "--web"], stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            url = next(line for line in demo.stdout if line.startswith("Open ")).split()[1]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)
                page = browser.new_page(viewport={"width": 1100, "height": 720})
                page.goto(f"{url}&grep=cart")
                page.locator(".event summary").nth(2).click()
                page.screenshot(path="docs/web.png")
        finally:
            demo.send_signal(signal.SIGINT)
