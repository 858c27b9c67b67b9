"""What a user does on the web page."""

from contextlib import contextmanager

from tests.server.serving import PATIENCE

HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&</b>'
ANSWER, QUESTION = ".answer > .markdown", ".user .text"
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


@contextmanager
def opened(browser, served, first_script="", **options):
    """The page, which must raise nothing, break no policy and call no other server."""
    faults, own = [], (served.server.url, "data:", "blob:")
    with browser.new_context(**options) as context:
        context.set_default_timeout(1000 * PATIENCE)
        context.add_init_script(first_script or ";")
        context.on("weberror", lambda event: faults.append(event.error))
        context.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        context.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page = visit(context.new_page(), served)
        yield page
        assert page.title() == "dunnock"
        assert page.locator("main :is(img:not(.pictures *, .welcome *), script)").count() == 0
    assert not faults


def visit(page, served):
    page.goto(served.server.url)
    page.locator("option").first.wait_for(state="attached")
    return page


def reload(page):
    page.reload()
    page.locator("option").first.wait_for(state="attached")


def button(page, name):
    return page.get_by_role("button", name=name, exact=name != "Settings")


def tab(page, name):
    return page.get_by_role("tab", name=name)


def picker(page):
    return page.get_by_role("combobox", name="Model")


def message(page):
    return page.get_by_label("Message", exact=True)


def posted_by(page, act):
    """Give the body of the chat request that `act` causes."""
    with page.expect_request("**/chat/completions") as posted:
        act()
    return posted.value.post_data_json


def say(page, text):
    """Send a message, and give the body that was posted."""
    message(page).fill(text)
    return posted_by(page, lambda: page.keyboard.press("Enter"))


def finish(page):
    """Wait until the answer under way has ended."""
    page.locator("#chat:not(.busy)").wait_for(state="attached")


def ask(page, text):
    """Send a message, wait for its answer, and give the texts that were posted."""
    body = say(page, text)
    finish(page)
    return contents(body)


def contents(body):
    return [each["content"] for each in body["messages"]]


def posts(page):
    """Give a list that gathers the body of every later POST."""
    bodies = []
    page.on("request", lambda r: r.method == "POST" and bodies.append(r.post_data_json))
    return bodies
