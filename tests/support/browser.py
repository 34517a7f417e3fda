"""Drives ComfyUI's real frontend in headless Chromium."""

import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Error, sync_playwright

WORKFLOWS = Path(__file__).resolve().parents[2] / "workflows"
RENDERERS = ("canvas", "vue")
# Without a GPU, the in-process tests interpret Triton, which would take a server minutes.
ENVIRONMENT = {"TRITON_INTERPRET": "0"}
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
}
_PATIENCE_MS = 180_000
_CORNER = (90, 150)

# Keeps the events that end a job.
_RECORDER = """() => {
    window.endings = [];
    for (const type of ["execution_success", "execution_error", "execution_interrupted"])
        app.api.addEventListener(type, ({ detail }) => endings.push({ type, ...detail }));
}"""


class NoBrowser(Exception):
    pass


@contextmanager
def chromium():
    """The system's Chromium, else Playwright's own, else Chrome or Edge."""
    installed = filter(None, map(shutil.which, ("chromium", "chromium-browser")))
    choices = [*({"executable_path": path} for path in installed), {}, {"channel": "chrome"}, {"channel": "msedge"}]
    with sync_playwright() as playwright:
        for choice in choices:
            try:
                browser = playwright.chromium.launch(args=["--no-proxy-server", "--disable-gpu"], **choice)
                break
            except Error as error:
                problem = error
        else:
            raise NoBrowser("needs Chromium, Chrome or Edge") from problem
        try:
            yield browser
        finally:
            browser.close()


def workflow(name):
    return json.loads((WORKFLOWS / f"{name}.json").read_text("utf-8"))


class Frontend:
    """One browser window."""

    def __init__(self, browser, server, size=(1600, 1100), scale=1):
        self.server = server
        self.errors, self.requests, self._questions = [], [], []
        server.request("/settings", _SETTINGS)
        context = browser.new_context(
            viewport={"width": size[0], "height": size[1]},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
            locale="en-US",
            reduced_motion="reduce",
        )
        context.set_default_timeout(_PATIENCE_MS)
        context.route(re.compile("^https:"), lambda route: route.abort())  # The server speaks plain HTTP.
        self.page = context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        self.page.on("request", self._note_request)
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(server.url)
        self._wait_until_started()

    def _note_request(self, request):
        self.requests.append(request.url)
        if "/api/quickstep/" in request.url:
            self._questions.append(request)

    def reload(self):
        self._questions.clear()
        self.page.goto(self.server.url)
        self._wait_until_started()

    def _wait_until_started(self):
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow && app.api.clientId")
        self.page.wait_for_function("!app.extensionManager.spinner")
        self.page.evaluate(_RECORDER)
        self.settle()

    def settle(self):
        """Waits for a workflow's load, and for the frames that lay it out."""
        tracker = "app.extensionManager.workflow.activeWorkflow.changeTracker"
        self.page.wait_for_function(f"!({tracker}.isLoadingGraph ?? {tracker}.constructor.isLoadingGraph)")
        self.page.evaluate("async () => { for (let i = 0; i < 6; i++) await new Promise(requestAnimationFrame) }")

    def set(self, setting, value):
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [setting, value])
        self.settle()

    def use(self, renderer, theme="dark"):
        self.set("Comfy.VueNodes.Enabled", renderer == "vue")
        self.set("Comfy.ColorPalette", theme)

    def open(self, graph, name):
        """Opens the workflow `graph` in a new tab."""
        self.page.evaluate("([graph, name]) => app.loadGraphData(graph, true, true, name)", [graph, name])
        self.settle()

    def switch_to(self, name):
        self.page.locator(".workflow-tab").get_by_text(name, exact=True).click()
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
        self.settle()

    def on_nodes(self, kind, body, argument=None):
        """The values of the JavaScript expression `body` for each `node` of type `kind`, in order of id."""
        script = f"""([kind, argument]) => app.rootGraph.nodes.filter((node) => node.type === kind)
            .sort((a, b) => a.id - b.id).map((node) => {body})"""
        return self.page.evaluate(script, [kind, argument])

    def fill(self, kind, **values):
        """Sets widgets on every node of type `kind`."""
        assign = "node.widgets.find((widget) => widget.name === name).value = value"
        self.on_nodes(kind, f"Object.entries(argument).forEach(([name, value]) => {assign})", values)

    def queue(self):
        self.page.evaluate("async () => { endings.length = 0; await app.queuePrompt(0) }")
        assert not self.page.evaluate("app.extensionManager.lastNodeErrors")

    def ending(self):
        self.page.wait_for_function("endings.length", polling=100)
        self.settle()
        while self._questions:  # The page asks the server what to show, and an answer may lead to another question.
            questions, self._questions = self._questions, []
            if response := questions[-1].response():
                response.body()
            self.settle()
        return self.page.evaluate("endings[0]")

    def run(self):
        self.queue()
        ending = self.ending()
        assert ending["type"] == "execution_success", ending.get("exception_message")

    def look_at(self, left, top, scale=1):
        """Puts that point of the graph just inside the toolbars, and returns that place in the window."""
        script = """([left, top, scale, x, y]) => {
            Object.assign(app.canvas.ds, { scale, offset: [x / scale - left, y / scale - top] });
            app.canvas.setDirty(true, true);
        }"""
        self.page.evaluate(script, [left, top, scale, *_CORNER])
        self.settle()
        return _CORNER
