"""Opens pages in headless Chromium, and prints what each one's live DOM holds, as one JSON object.

It speaks the DevTools protocol over a pipe. For each PAGE it also saves PAGE.desktop.png and PAGE.phone.png.
"""

import base64
import json
import os
import subprocess
import sys

FACTS = """({
    title: document.title,
    text: document.body.textContent,
    elements: [...new Set([...document.querySelectorAll('*')].map(element => element.localName))],
    attributes: [...new Set([...document.querySelectorAll('*')].flatMap(element => element.getAttributeNames()))],
    links: [...document.querySelectorAll('[href]')].map(element => element.getAttribute('href')),
    commands: document.querySelectorAll('#timeline li.command').length,
    has_run: 'pwned' in window,
})"""
LAYOUT = """({
    background: getComputedStyle(document.body).backgroundColor,
    overflows: document.documentElement.scrollWidth > document.documentElement.clientWidth,
})"""
OPEN_DETAILS = "[...document.querySelectorAll('details')].slice(0, 50).forEach(details => details.open = true)"
PROBLEMS = """(document.getElementById('show-problem').click(),
    [...document.querySelectorAll('#timeline li .badge')].slice(0, 50)
        .filter(badge => getComputedStyle(badge.closest('li')).display != 'none').map(badge => badge.textContent))"""
INJECT = """(document.body.append(Object.assign(document.createElement('script'), {text: 'window.injected = 1'})),
    'injected' in window)"""


class Browser:
    def __init__(self):
        # Chromium reads commands from descriptor 3, and writes replies to descriptor 4.
        line = "exec chromium --headless --no-sandbox --disable-gpu --remote-debugging-pipe 3<&0 4>&1 >&2 </dev/null"
        self.process = subprocess.Popen(line, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.unread = b""
        self.last_id = 0
        self.events = []
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ["Page", "Network", "Log"]:
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            data = os.read(self.process.stdout.fileno(), 1 << 20)
            assert data, "Chromium has exited"
            self.unread += data
        message, self.unread = self.unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.last_id += 1
        request = {"id": self.last_id, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self.receive()).get("id") != self.last_id:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def open(self, page):
        self.events.clear()
        self.call("Page.navigate", url=f"file://{os.path.abspath(page)}")
        while not self.seen("Page.loadEventFired"):
            self.receive()


def inspect(browser, page):
    browser.open(page)
    report = browser.evaluate(FACTS)
    browser.evaluate(OPEN_DETAILS)
    for device, width, scheme in [("desktop", 1100, "light"), ("phone", 360, "dark")]:
        browser.call("Emulation.setDeviceMetricsOverride", width=width, height=1700, deviceScaleFactor=1, mobile=False)
        browser.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        report[device] = browser.evaluate(LAYOUT)
        with open(f"{page}.{device}.png", "wb") as file:
            file.write(base64.b64decode(browser.call("Page.captureScreenshot")["data"]))
    report["problems"] = browser.evaluate(PROBLEMS)
    report["requests"] = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    # Anything that the content security policy blocks is logged here.
    report["console"] = [event["entry"]["text"] for event in browser.seen("Log.entryAdded")]
    report["runs_injected_script"] = browser.evaluate(INJECT)
    return report


browser = Browser()
print(json.dumps({page: inspect(browser, page) for page in sys.argv[1:]}))
browser.process.kill()
