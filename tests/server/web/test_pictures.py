"""Pictures in a chat."""

import pytest

from tests.seeing import data_url, png, tiny_seer
from tests.server.serving import serving
from tests.server.web.browsing import button, finish, message, opened, reload, say

pytestmark = pytest.mark.heavy


_BRING = """([name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = name === "paste" ? new ClipboardEvent(name, options) : new DragEvent(name, options);
  document.querySelector("[name=message]").dispatchEvent(event);
}"""
_STORED_PICTURES = """async () => {
  const result = (call) => new Promise((done) => (call.onsuccess = () => done(call.result)));
  const database = await result(indexedDB.open("dunnock"));
  return result(database.transaction("pictures").objectStore("pictures").count());
}"""


def test_pictures_are_attached_pasted_dropped_kept_and_deleted(browser, expect, tmp_path):
    files = [png(20, 20, seed) for seed in range(4)]

    def choose(name, kind, data):
        with page.expect_file_chooser() as chooser:
            page.get_by_label("Attach a picture").click()
        chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})

    with serving(tiny_seer(tmp_path)) as served, opened(browser, served) as page:
        button(page, "Settings").click()
        page.get_by_label("Longest answer").fill("3")
        choose("a.txt", "text/plain", b"a")
        expect(page.locator("#chat .error")).to_have_text("a.txt is not a picture.")
        choose("a.png", "image/png", files[0])
        for name, data in zip(("paste", "drop", "drop"), files[1:], strict=True):
            page.evaluate(_BRING, [name, list(data)])
        expect(page.locator("#attached img")).to_have_count(4)
        page.get_by_label("Remove picture 3").click()
        *images, text = say(page, "What?")["messages"][0]["content"]
        assert [part["image_url"]["url"] for part in images] == [
            data_url(files[i]) for i in (0, 1, 3)
        ]
        expect(page.locator(".note")).to_contain_text("token")
        expect(page.locator(".user img").first).to_have_js_property("naturalWidth", 20)
        reload(page)
        expect(page.locator(".user img").first).to_have_js_property("naturalWidth", 20)
        assert text["text"] == "What?" and say(page, "And?")["messages"][0]["content"][:3] == images
        finish(page)

        choose("cut.png", "image/png", files[0][:200])
        say(page, "This?")
        expect(page.locator("#chat .error")).to_contain_text("is damaged")
        expect(page.locator("#attached img")).to_have_count(1)
        expect(message(page)).to_have_value("This?")

        reload(page)
        expect(page.locator("#attached img")).to_have_count(1)
        before = page.evaluate(_STORED_PICTURES)
        button(page, "Chats").click()
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, "Delete What?").click()
        expect(page.locator("#chats li")).to_have_count(0)
        assert page.evaluate(_STORED_PICTURES) == before - 3
